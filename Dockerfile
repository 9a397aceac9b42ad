# Three images: --target cuda, --target vulkan, and by default the last stage, for CPUs.
# Any Debian-based image with Python 3.11 or later. The vulkan target needs Debian 13 or later.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-trixie
# Its glibc must be no newer than BASE_IMAGE's. CUDA 13 would drop cards older than Turing,
# and 12.8 lacks sm_121a, which a DGX Spark needs.
ARG CUDA_IMAGE=docker.io/nvidia/cuda:12.9.1-devel-ubuntu22.04

# Taking the list out of pyproject.toml keeps the slow layer cached until a dependency changes.
FROM ${BASE_IMAGE} AS lists
COPY pyproject.toml constraints.txt /lists/
RUN cd /lists \
 && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" >dependencies.txt

FROM ${BASE_IMAGE} AS compiler
RUN apt-get update && apt-get install -y --no-install-recommends g++ cmake ninja-build
COPY tools/ggml/fetch.py tools/ggml/source.txt /ggml/
RUN PIP_NO_CACHE_DIR=1 python /ggml/fetch.py /ggml
COPY tools/ggml/build /ggml/

FROM compiler AS ggml-cpu
# Empty: the list in tools/ggml/build.
ARG CPU_VARIANTS=
RUN /ggml/build /ggml/*.tar.gz /opt/ggml cpu

FROM compiler AS ggml-vulkan
RUN apt-get update && apt-get install -y --no-install-recommends glslc libvulkan-dev spirv-headers
RUN /ggml/build /ggml/*.tar.gz /opt/ggml vulkan

FROM ${CUDA_IMAGE} AS ggml-cuda
RUN apt-get update && apt-get install -y --no-install-recommends cmake ninja-build
COPY --from=compiler /ggml /ggml
# Empty: machine code for cards from Pascal to Blackwell. One card's number, such as 89, compiles several times faster.
ARG CUDA_ARCHITECTURES=
RUN /ggml/build /ggml/*.tar.gz /opt/ggml cuda \
 && cp -L /usr/local/cuda/lib64/libcudart.so.?? /usr/local/cuda/lib64/libcublas.so.?? \
          /usr/local/cuda/lib64/libcublasLt.so.?? /opt/ggml/

FROM ${BASE_IMAGE} AS dependencies
COPY --from=lists /lists/dependencies.txt /lists/constraints.txt /lists/
RUN python -m venv /opt/shardwright \
 && /opt/shardwright/bin/pip install --no-cache-dir -c /lists/constraints.txt -r /lists/dependencies.txt

FROM compiler AS project
RUN python -m venv /opt/shardwright
COPY . /source
# With SHARDWRIGHT_GGML set, the package is built without a ggml of its own.
RUN SHARDWRIGHT_GGML=/opt/ggml /opt/shardwright/bin/pip install --no-cache-dir --no-deps --prefix /project /source

FROM ${BASE_IMAGE} AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 libstdc++6 && rm -rf /var/lib/apt/lists/*
COPY --from=ggml-cpu /opt/ggml /opt/ggml
COPY --from=dependencies /opt/shardwright /opt/shardwright
COPY --from=project /project /opt/shardwright
ENV PATH=/opt/shardwright/bin:$PATH PYTHONUNBUFFERED=1 SHARDWRIGHT_GGML=/opt/ggml
CMD ["shardwright", "--help"]

FROM runtime AS vulkan
RUN apt-get update && apt-get install -y --no-install-recommends libvulkan1 mesa-vulkan-drivers && rm -rf /var/lib/apt/lists/*
COPY --from=ggml-vulkan /opt/ggml/libggml-vulkan.so /opt/ggml/
ENV MESA_SHADER_CACHE_DIR=/tmp
USER 65532:65532

FROM runtime AS cuda
COPY --from=ggml-cuda /opt/ggml/libggml-cuda.so /opt/ggml/libcu* /opt/ggml/
# The driver comes from the node: through NVIDIA's runtime, or on GKE in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/opt/ggml:/usr/local/nvidia/lib64 CUDA_CACHE_PATH=/tmp/cuda
USER 65532:65532

FROM runtime AS cpu
USER 65532:65532
