// llama.cpp's logits at every position, on the CPU. None of its own tools takes token ids and gives these.
// Usage: llama_logits MODEL OUT STEP ID...   OUT gets one row of float32 for each id.

#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

static void require(bool holds, const char *failure) {
    if (!holds) {
        fprintf(stderr, "%s\n", failure);
        exit(1);
    }
}

int main(int argc, char **argv) {
    require(argc > 4 && atoi(argv[3]) > 0, "usage: llama_logits MODEL OUT STEP ID...");
    int step = atoi(argv[3]), count = argc - 4;

    ggml_backend_load_all_from_path(TOOLS);  // for builds whose back ends are plug-ins
    llama_backend_init();
    ggml_backend_dev_t no_gpus[] = {NULL};
    struct llama_model_params loading = llama_model_default_params();
    loading.devices = no_gpus;
    struct llama_model *model = llama_model_load_from_file(argv[1], loading);
    require(model, "the model does not load");

    struct llama_context_params running = llama_context_default_params();
    running.n_ctx = count;
    running.n_batch = running.n_ubatch = step;
    running.n_threads = running.n_threads_batch = 1;  // its threads spin, which is slow on a busy machine
    struct llama_context *context = llama_init_from_model(model, running);
    require(context, "the context cannot be made");

    size_t width = llama_vocab_n_tokens(llama_model_get_vocab(model));
    struct llama_batch batch = llama_batch_init(step, 0, 1);
    FILE *out = fopen(argv[2], "wb");
    require(out, "the output cannot be opened");
    for (int start = 0; start < count; start += step) {
        batch.n_tokens = count - start < step ? count - start : step;
        for (int i = 0; i < batch.n_tokens; i++) {
            batch.token[i] = atoi(argv[4 + start + i]);
            batch.pos[i] = start + i;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = 0;
            batch.logits[i] = true;
        }
        require(llama_decode(context, batch) == 0, "decoding failed");
        for (int i = 0; i < batch.n_tokens; i++) {
            require(fwrite(llama_get_logits_ith(context, i), sizeof(float), width, out) == width, "writing failed");
        }
    }
    require(fclose(out) == 0, "writing failed");
    return 0;
}
