# Any Debian-based image with Python 3.11 or later.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm

# Splitting the lists here keeps the slow layers cached until their own lines change.
FROM ${BASE_IMAGE} AS lists
COPY pyproject.toml constraints.txt /lists/
RUN cd /lists \
 && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" >all.txt \
 && grep ^ggml-python all.txt >ggml.txt \
 && grep -v ^ggml-python all.txt >others.txt

FROM ${BASE_IMAGE} AS ggml
RUN apt-get update && apt-get install -y --no-install-recommends g++ cmake ninja-build
COPY --from=lists /lists/ggml.txt /lists/
# One library for each processor family; a worker picks the best that its node can run.
RUN CMAKE_ARGS="-DGGML_LLAMAFILE=ON -DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON" \
    pip wheel --no-cache-dir --no-deps --wheel-dir /wheels -r /lists/ggml.txt

FROM ${BASE_IMAGE} AS dependencies
COPY --from=lists /lists/others.txt /lists/constraints.txt /lists/
COPY --from=ggml /wheels /wheels
RUN python -m venv /opt/shardwright \
 && /opt/shardwright/bin/pip install --no-cache-dir -c /lists/constraints.txt -r /lists/others.txt /wheels/*.whl

FROM dependencies AS project
COPY . /source
RUN /opt/shardwright/bin/pip install --no-cache-dir --no-deps --prefix /project /source

FROM ${BASE_IMAGE}
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 libstdc++6 && rm -rf /var/lib/apt/lists/*
COPY --from=dependencies /opt/shardwright /opt/shardwright
COPY --from=project /project /opt/shardwright
ENV PATH=/opt/shardwright/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
CMD ["shardwright", "--help"]
