// The weighted sum of the outputs of a token's experts. ggml would pass over them once to weigh, and once for each sum.

#include "vectors.h"

// Inputs: a row for each of each token's experts, and their routing weights. Rows are whole vectors.
EXPORT void sum_experts(Tensor *out, int thread, int threads, void *) {
    const Tensor *rows = out->inputs[0], *weights = out->inputs[1];
    const int64_t vectors = rows->shape[0] / LANES, experts = rows->shape[1], tokens = rows->shape[2];
    for (int64_t token = tokens * thread / threads; token < tokens * (thread + 1) / threads; token++) {
        Floats *sums = (Floats *)out->data + token * vectors;
        const char *token_weights = weights->data + token * weights->steps[2];
        for (int64_t expert = 0; expert < experts; expert++) {
            const Floats *row = (const Floats *)(rows->data + token * rows->steps[2] + expert * rows->steps[1]);
            const float weight = *(const float *)(token_weights + expert * weights->steps[1]);
            for (int64_t v = 0; v < vectors; v++) sums[v] = fused(row[v], all(weight), expert ? sums[v] : all(0));
        }
    }
}
