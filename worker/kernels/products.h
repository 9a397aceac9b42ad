// What the matrix products of all formats share: the layout in tiles, the routing to experts and the division of work.
//
// A matrix is held in tiles of 16 rows whose blocks are interleaved, so that each lane of a vector belongs to one row
// and nothing has to be added across lanes. A token's result is the same whatever else is in the step.
//
// A product is two nodes of a graph. `prepare` rounds the input and sorts the tokens by expert, and `multiply` does the
// rest. A format is a struct with these members:
//
//   Tile       a TileOf<...>, which describes its blocks
//   BLOCK      the values in a block
//   TOKENS     how many tokens' sums fit in registers
//   Input      a block of a token's input, with a method `round` unless it is the F32 values themselves
//   add_block  adds one block's products to the totals
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "vectors.h"

#define EACH(index, count) _Pragma("GCC unroll 32") for (int index = 0; index < (count); index++)

constexpr int TILE_ROWS = 16;
constexpr int LINE = 64;  // bytes of the processor's cache

// A strip is the two vectors of rows that are computed together: the halves of a tile, or with AVX-512 two tiles.
constexpr int STRIP_ROWS = 2 * LANES, STRIP_TILES = STRIP_ROWS / TILE_ROWS;
constexpr int first_row(int vector) { return vector * LANES % TILE_ROWS; }

typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

// One block of each of 16 rows. As stored, a block is F16 scales and chunks of other bytes.
template <int SCALES, class Chunk, int CHUNKS, bool SCALES_LAST = false>
struct TileOf {
    static constexpr int BLOCK_BYTES = SCALES * sizeof(Half) + CHUNKS * sizeof(Chunk);
    static constexpr int SCALES_AT = SCALES_LAST ? CHUNKS * sizeof(Chunk) : 0;
    static constexpr int CHUNKS_AT = SCALES_LAST ? 0 : SCALES * sizeof(Half);

    Chunk chunks[CHUNKS][TILE_ROWS];
    Half scales[SCALES][TILE_ROWS];

    Floats scale(int vector, int index = 0) const { return widen(scales[index] + first_row(vector)); }
    Bits bits(int vector, int chunk) const { return *(const Bits *)(chunks[chunk] + first_row(vector)); }

    void set_rows(const char *blocks, int64_t step) {
        EACH(i, SCALES) EACH(r, TILE_ROWS)
            memcpy(&scales[i][r], blocks + r * step + SCALES_AT + i * sizeof(Half), sizeof(Half));
        for (int i = 0; i < CHUNKS; i++) EACH(r, TILE_ROWS)
            memcpy(&chunks[i][r], blocks + r * step + CHUNKS_AT + i * sizeof(Chunk), sizeof(Chunk));
    }

    void get_row(int row, char *block) const {
        EACH(i, SCALES) memcpy(block + SCALES_AT + i * sizeof(Half), &scales[i][row], sizeof(Half));
        for (int i = 0; i < CHUNKS; i++) memcpy(block + CHUNKS_AT + i * sizeof(Chunk), &chunks[i][row], sizeof(Chunk));
    }
};

// Fetches weights from memory at an even pace, which the processor's own look-ahead does at half the speed. If tokens
// make several passes over a strip, it takes all of them to fetch the next, so that fetching and computing overlap.
struct ReadAhead {
    static constexpr int LEAD = 16384;  // bytes, when there is one pass

    const char *at;
    int64_t passes, due;
    bool is_streamed;

    // To be called at every PARTS-th part of a block.
    template <class Tile, int PARTS = 1>
    __attribute__((always_inline)) void advance() {
        constexpr int BYTES = STRIP_TILES * sizeof(Tile) / PARTS, LINES = (BYTES + LINE - 1) / LINE;
        if (--due) return;
        if (is_streamed) EACH(line, LINES) __builtin_prefetch(at + line * LINE, 0, 0);
        else EACH(line, LINES) __builtin_prefetch(at + line * LINE);
        at += BYTES, due = passes;
    }
};

// Weights that are read once are fetched as non-temporal, which leaves the caches to all that runs between two steps.
// Not on Intel's processors, where such lines bypass L2, and so fewer of them can be in flight.
static const bool STREAMS_WEIGHTS = (__builtin_cpu_init(), __builtin_cpu_is("amd"));

// Where a strip lies. Its tiles alternate block by block, so that it is read from start to end.
template <class Format>
struct Strip {
    typename Format::Tile *tiles;
    int64_t blocks;
    int width;  // in tiles; the last strip of a matrix may be one short

    Strip(const Tensor *matrix, int64_t expert, int64_t index) : blocks(matrix->shape[0] / Format::BLOCK) {
        const int64_t count = matrix->shape[1] / TILE_ROWS, first = index * STRIP_TILES;
        tiles = (typename Format::Tile *)matrix->data + (expert * count + first) * blocks;
        width = lesser(STRIP_TILES, count - first);
    }
};

INLINE int strips_in(const Tensor *matrix) { return (matrix->shape[1] + STRIP_ROWS - 1) / STRIP_ROWS; }

template <class Format>
void tile(Tensor *matrix) {
    using Tile = typename Format::Tile;
    static_assert(sizeof(Tile) == TILE_ROWS * Tile::BLOCK_BYTES);
    const int64_t row_bytes = matrix->shape[0] / Format::BLOCK * Tile::BLOCK_BYTES;
    std::vector<char> rows(STRIP_ROWS * row_bytes);
    for (int64_t expert = 0; expert < matrix->shape[2]; expert++)
        for (int index = 0; index < strips_in(matrix); index++) {
            const Strip<Format> strip(matrix, expert, index);
            memcpy(rows.data(), strip.tiles, strip.width * TILE_ROWS * row_bytes);
            Tile *tile = strip.tiles;
            for (int64_t b = 0; b < strip.blocks; b++)
                for (int row = 0; row < strip.width * TILE_ROWS; row += TILE_ROWS)
                    tile++->set_rows(&rows[row * row_bytes + b * Tile::BLOCK_BYTES], row_bytes);
        }
}

template <class Format>
void read_row(const Tensor *matrix, int64_t row, char *into) {
    const Strip<Format> strip(matrix, 0, row / STRIP_ROWS);
    const typename Format::Tile *tile = strip.tiles + row % STRIP_ROWS / TILE_ROWS;
    for (int64_t b = 0; b < strip.blocks; b++, tile += strip.width)
        tile->get_row(row % TILE_ROWS, into + b * Format::Tile::BLOCK_BYTES);
}

// The result of `prepare`. A route is one row of the output: a token, or one of a token's experts.
struct Prepared {
    struct Group {
        int32_t expert, first, count;  // its routes
    };

    int32_t tasks_taken;
    char apart[2 * LINE - 4];  // so that threads which take tasks do not disturb those that read the rest
    int32_t route_count, group_count;

    // These follow it in memory.
    Group *groups() { return (Group *)(this + 1); }
    int32_t *routes() { return (int32_t *)(groups() + route_count); }
    static int64_t inputs_at(int64_t routes) { return sizeof(Prepared) + routes * (sizeof(Group) + sizeof(int32_t)); }

    // Without `ids`, all routes lead to the only matrix.
    void sort_routes(int count, const Tensor *ids, int experts) {
        tasks_taken = 0, route_count = count, group_count = 0;
        if (!ids) {
            groups()[group_count++] = {0, 0, count};
            for (int route = 0; route < count; route++) routes()[route] = route;
            return;
        }
        const auto expert_of = [&](int route) {
            const int32_t *chosen = (const int32_t *)(ids->data + route / ids->shape[0] * ids->steps[1]);
            return lesser(greater(chosen[route % ids->shape[0]], 0), experts - 1);
        };
        std::vector<int32_t> places(experts);
        for (int route = 0; route < count; route++) places[expert_of(route)]++;
        for (int expert = 0, first = 0; expert < experts; expert++) {
            const int size = places[expert];
            if (size) groups()[group_count++] = {expert, first, size};
            places[expert] = first, first += size;
        }
        for (int route = 0; route < count; route++) routes()[places[expert_of(route)]++] = route;
    }
};

template <class Format>
constexpr bool ROUNDS_INPUT = sizeof(typename Format::Input) != Format::BLOCK * sizeof(float);

template <class Format>
int64_t prepared_bytes(int64_t input_values, int64_t routes) {
    const int64_t blocks = ROUNDS_INPUT<Format> ? input_values / Format::BLOCK : 0;
    return Prepared::inputs_at(routes) + blocks * sizeof(typename Format::Input);
}

INLINE const float *row_of(const Tensor *x, int row) {
    const int rows = x->shape[1];
    return (const float *)(x->data + row % rows * x->steps[1] + row / rows * x->steps[2]);
}

// Inputs: the matrix, the input, and the ids of each token's experts if there are any.
template <class Format>
void prepare(Tensor *out, int thread, int threads) {
    const Tensor *matrix = out->inputs[0], *x = out->inputs[1], *ids = out->inputs[2];
    const int64_t rows = x->shape[1] * x->shape[2], routes = ids ? ids->shape[0] * ids->shape[1] : rows;
    if (thread == 0) ((Prepared *)out->data)->sort_routes(routes, ids, matrix->shape[2]);
    if constexpr (ROUNDS_INPUT<Format>) {
        auto *inputs = (typename Format::Input *)(out->data + Prepared::inputs_at(routes));
        const int64_t blocks = x->shape[0] / Format::BLOCK, end = rows * blocks * (thread + 1) / threads;
        for (int64_t at = rows * blocks * thread / threads; at < end;) {
            const float *row = row_of(x, at / blocks);
            for (int64_t b = at % blocks; b < blocks && at < end; b++) inputs[at++].round(row + b * Format::BLOCK);
        }
    }
}

// Some tokens' pass over a strip.
template <class Format>
struct Pass {
    Strip<Format> strip;
    ReadAhead ahead;  // all zeros, and so never due, if no strip follows
    const typename Format::Input *inputs[Format::TOKENS];
    float *outputs[Format::TOKENS];
    const char *next_inputs;  // to fetch meanwhile, if they are too many to stay in the core's own cache
};

template <class Format, int COUNT = Format::TOKENS>
__attribute__((noinline)) void run(Pass<Format> &pass, int count) {
    if constexpr (COUNT > 1)
        if (count < COUNT) return run<Format, COUNT - 1>(pass, count);
    const int64_t blocks = pass.strip.blocks, width = STRIP_TILES == 1 ? 1 : pass.strip.width;
    const bool is_short = width < STRIP_TILES;  // then its one tile is computed twice
    const typename Format::Tile *tiles[2] = {pass.strip.tiles, pass.strip.tiles + width - 1};
    const typename Format::Input *inputs[COUNT];
    EACH(t, COUNT) inputs[t] = pass.inputs[t];
    EACH(t, COUNT) EACH(v, 2) __builtin_prefetch(pass.outputs[t] + v * LANES);
    ReadAhead ahead = pass.ahead;
    const char *next_inputs = pass.next_inputs;
    Floats totals[COUNT][2];
    EACH(t, COUNT) EACH(v, 2) totals[t][v] = all(0);
    for (int64_t b = 0; b < blocks; b++) {
        if (next_inputs) {
            constexpr int BYTES = COUNT * sizeof(typename Format::Input);
            EACH(line, (BYTES + LINE - 1) / LINE) __builtin_prefetch(next_inputs + b * BYTES + line * LINE);
        }
        Format::template add_block<COUNT>(totals, tiles, inputs, ahead);
        EACH(v, 2) tiles[v] += width;
        EACH(t, COUNT) inputs[t]++;
    }
    EACH(t, COUNT) EACH(v, 2) ((Floats *)pass.outputs[t])[is_short ? 0 : v] = totals[t][v];
    pass.ahead = ahead;
}

// Hands a thread the numbers of its strips, a range at a time, so that a slow or interrupted core holds up no other.
class Tasks {
   public:
    // `work` is the bytes of weights that all passes over all `count` strips read.
    Tasks(int32_t &taken, int count, int64_t work, int thread, int threads)
        : taken(taken), count(count), threads(threads) {
        const int for_each_thread = std::clamp<int64_t>(work / threads / LEAST_WORK, 1, MOST_RANGES);
        ranges = greater(lesser(threads * for_each_thread, count), 1);
        enter(thread);
    }

    // Returns `count` or more when none is left.
    int next() {
        if (at == end) enter(threads + __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED));
        return at++;
    }

   private:
    // A range begins with nothing fetched, and at its end fetches what another thread will read. So it must be long.
    static constexpr int LEAST_WORK = 16 * ReadAhead::LEAD, MOST_RANGES = 8;

    int32_t &taken;
    const int count, threads;
    int ranges, at, end;

    // Rounded up, so that the last range is a short one and the threads end together.
    int start_of(int64_t range) const { return (count * range + ranges - 1) / ranges; }
    void enter(int range) { at = start_of(range), end = start_of(range + 1); }
};

// Inputs: the matrix, the result of `prepare`, and the input if that is not rounded.
template <class Format>
void multiply(Tensor *out, int thread, int threads, int routes_per_input) {
    using Input = typename Format::Input;
    const Tensor *matrix = out->inputs[0];
    Prepared &prepared = *(Prepared *)out->inputs[1]->data;
    const char *rounded = out->inputs[1]->data + Prepared::inputs_at(prepared.route_count);
    const int per_matrix = strips_in(matrix), count = per_matrix * prepared.group_count;
    const auto strip_of = [&](int task) {
        return Strip<Format>(matrix, prepared.groups()[task / per_matrix].expert, task % per_matrix);
    };
    const int64_t strip_bytes = matrix->shape[0] / Format::BLOCK * STRIP_TILES * sizeof(typename Format::Tile);
    const int64_t all_passes = greater(prepared.group_count, prepared.route_count / Format::TOKENS);
    Tasks tasks(prepared.tasks_taken, count, all_passes * per_matrix * strip_bytes, thread, threads);
    for (int task = tasks.next(), next; task < count; task = next) {
        next = tasks.next();
        const Prepared::Group group = prepared.groups()[task / per_matrix];
        const int passes = (group.count + Format::TOKENS - 1) / Format::TOKENS;
        Pass<Format> pass = {strip_of(task)};
        if (passes == 1) pass.ahead = {(const char *)pass.strip.tiles + ReadAhead::LEAD, 1, 1, STREAMS_WEIGHTS};
        else if (next < count) pass.ahead = {(const char *)strip_of(next).tiles, passes, 1};
        const int32_t *route = prepared.routes() + group.first;
        for (int index = 0, left = group.count; index < passes; index++) {
            const int tokens = left / (passes - index);
            for (int t = 0; t < tokens; t++, route++) {
                const int input = *route / routes_per_input;
                if constexpr (ROUNDS_INPUT<Format>) pass.inputs[t] = (const Input *)rounded + input * pass.strip.blocks;
                else pass.inputs[t] = (const Input *)row_of(out->inputs[2], input);
                pass.outputs[t] = (float *)out->data + *route * matrix->shape[1] + task % per_matrix * STRIP_ROWS;
            }
            if (passes > 8 && prepared.group_count == 1)
                pass.next_inputs = (const char *)(pass.inputs[tokens - 1] + pass.strip.blocks);
            run(pass, tokens);
            left -= tokens;
        }
    }
}

#define EXPORT_FORMAT(NAME, Format)                                                                                    \
    EXPORT void tile_##NAME(Tensor *matrix) { tile<Format>(matrix); }                                                  \
    EXPORT void read_row_##NAME(Tensor *matrix, int row, char *into) { read_row<Format>(matrix, row, into); }          \
    EXPORT int64_t prepared_bytes_##NAME(int64_t values, int64_t routes) {                                             \
        return prepared_bytes<Format>(values, routes);                                                                 \
    }                                                                                                                  \
    EXPORT void prepare_##NAME(Tensor *out, int thread, int threads, void *) { prepare<Format>(out, thread, threads); }\
    EXPORT void multiply_##NAME(Tensor *out, int thread, int threads, const int32_t *routes_per_input) {               \
        multiply<Format>(out, thread, threads, *routes_per_input);                                                     \
    }
