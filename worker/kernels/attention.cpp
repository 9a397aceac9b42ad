// Attention that follows each request's own pages, so a step costs nothing for the rest of the KV cache.
//
// ggml's would read keys once for each query head and add values up in F16. This reads them once and adds in F32, and
// a token's result is the same whatever else is in the step.
//
// The KV cache is in blocks of 64 cells. Keys are [block][head][value][cell] and values are [block][head][cell][value],
// which makes both halves of attention the same small product.

#include "vectors.h"

namespace {

constexpr int BLOCK = 64;
constexpr int TILE = 6;          // rows whose sums fit in registers
constexpr int VECTORS = 2;       // for each of them
constexpr int GROUP = 8 * TILE;  // rows that share a pass over the cache
constexpr float LOG2_E = 1.44269504f, NEVER = -3e38f;

struct Settings {
    int32_t heads, kv_heads, head_dim, window, window_cells;  // 0 for no window, and for a paged KV cache
    float scale;
};

// A step's table has the number of entries, the entries, and then their pages.
struct Entry {
    int32_t row, tokens, position, slot, pages;
};

struct PageTable {
    const int32_t *numbers;
    int window_cells;  // the size of each slot's sliding-window cache, whose positions wrap around

    const Entry *begin() const { return (const Entry *)(numbers + 1); }
    const Entry *end() const { return begin() + numbers[0]; }

    int64_t cell(const Entry &entry, int position) const {
        if (window_cells) return int64_t(entry.slot) * window_cells + position % window_cells;
        return int64_t(numbers[entry.pages + position / BLOCK]) * BLOCK + position % BLOCK;
    }
};

// sums[row][column] = keep[row] * sums[row][column] + weights[row][...] times matrix[...][column]
// Meanwhile it fetches the same part of the matrix that comes next.
template <int COUNT, int WIDE>
INLINE void multiply(float *const *sums, const float *keep, const float *const *weights, const Half *matrix,
                     const Half *next, int step, int from, int to, int column) {
    Floats held[COUNT][WIDE];
    UNROLL for (int r = 0; r < COUNT; r++) UNROLL for (int v = 0; v < WIDE; v++)
        held[r][v] = keep ? ((Floats *)(sums[r] + column))[v] * all(keep[r]) : all(0);
    for (int i = from; i < to; i++) {
        __builtin_prefetch(next + i * step + column);
        Floats line[WIDE];
        UNROLL for (int v = 0; v < WIDE; v++) line[v] = widen(matrix + i * step + column + v * LANES);
        UNROLL for (int r = 0; r < COUNT; r++) UNROLL for (int v = 0; v < WIDE; v++)
            held[r][v] = fused(all(weights[r][i]), line[v], held[r][v]);
    }
    UNROLL for (int r = 0; r < COUNT; r++) UNROLL for (int v = 0; v < WIDE; v++)
        ((Floats *)(sums[r] + column))[v] = held[r][v];
}

// One query head of one token is a row. Its softmax is kept running, so the cache is passed over once.
struct Rows {
    const float *queries[GROUP];
    float *sums[GROUP];
    Floats denominators[GROUP];
    float peaks[GROUP];
    int positions[GROUP];
};

// The cells `from` to `to` of a block. Its first cell would stand at position `origin`.
struct Segment {
    const Half *keys, *values, *next_keys;
    int from, to, origin;
};

template <int COUNT>
void attend_segment(const Settings &s, Rows &rows, int first, const Segment &segment) {
    alignas(64) float scores[COUNT][BLOCK];
    float *each[COUNT], keep[COUNT];
    for (int r = 0; r < COUNT; r++) each[r] = scores[r];
    for (int column = 0; column < BLOCK; column += VECTORS * LANES)
        multiply<COUNT, VECTORS>(each, nullptr, rows.queries + first, segment.keys, segment.values, BLOCK, 0,
                                 s.head_dim, column);
    UNROLL for (int r = 0; r < COUNT; r++) {
        const int own = rows.positions[first + r] - segment.origin;
        const int from = s.window ? greater(segment.from, own + 1 - s.window) : segment.from;
        const int to = lesser(segment.to, own + 1);
        Floats *line = (Floats *)scores[r], top = all(rows.peaks[first + r]);
        UNROLL for (int v = 0; v < BLOCK / LANES; v++) {
            // Chosen, not added, so that nothing in other cells can show: they may hold another request's NaN.
            const Ints cell = LANE + v * LANES;
            line[v] = (cell >= from) & (cell < to) ? line[v] * all(s.scale * LOG2_E) : all(-__builtin_inff());
            top = line[v] > top ? line[v] : top;
        }
        const float peak = highest(top);
        const Floats kept = power_of_two(all(rows.peaks[first + r] - peak));
        Floats denominators = rows.denominators[first + r] * kept;
        UNROLL for (int v = 0; v < BLOCK / LANES; v++) denominators += line[v] = power_of_two(line[v] - all(peak));
        rows.denominators[first + r] = denominators, rows.peaks[first + r] = peak, keep[r] = kept[0];
    }
    int column = 0;
    for (; column + VECTORS * LANES <= s.head_dim; column += VECTORS * LANES)
        multiply<COUNT, VECTORS>(rows.sums + first, keep, each, segment.values, segment.next_keys, s.head_dim,
                                 segment.from, segment.to, column);
    for (; column < s.head_dim; column += LANES)
        multiply<COUNT, 1>(rows.sums + first, keep, each, segment.values, segment.next_keys, s.head_dim,
                           segment.from, segment.to, column);
}

constexpr decltype(&attend_segment<1>) ATTEND_SEGMENT[TILE] = {
    attend_segment<1>, attend_segment<2>, attend_segment<3>, attend_segment<4>, attend_segment<5>, attend_segment<6>};

void attend_group(Tensor *out, const Settings &s, const PageTable &table, const Entry &entry, int kv_head, int first,
                  int count) {
    const Tensor *queries = out->inputs[1], *sinks = out->inputs[4];
    const Half *keys = (const Half *)out->inputs[2]->data, *values = (const Half *)out->inputs[3]->data;
    const int sharing = s.heads / s.kv_heads;
    Rows rows;
    for (int r = 0; r < count; r++) {
        const int token = (first + r) / sharing, head = kv_head * sharing + (first + r) % sharing;
        const int64_t row = entry.row + token;
        rows.queries[r] = (const float *)(queries->data + row * queries->steps[2] + head * queries->steps[1]);
        rows.sums[r] = (float *)out->data + (row * s.heads + head) * s.head_dim;
        __builtin_memset(rows.sums[r], 0, s.head_dim * sizeof(float));
        rows.peaks[r] = sinks ? ((const float *)sinks->data)[head] * LOG2_E : NEVER;
        rows.denominators[r] = all(0), rows.denominators[r][0] = sinks != nullptr;
        rows.positions[r] = entry.position + token;
    }
    const auto block_of = [&](int position) {
        return (table.cell(entry, position) / BLOCK * s.kv_heads + kv_head) * BLOCK * s.head_dim;
    };
    const int end = rows.positions[count - 1] + 1;
    for (int position = s.window ? greater(rows.positions[0] + 1 - s.window, 0) : 0; position < end;) {
        const int64_t at = block_of(position);
        const int from = table.cell(entry, position) % BLOCK;
        const int until_wrap = s.window_cells ? s.window_cells - position % s.window_cells : BLOCK;
        const int length = lesser(lesser(BLOCK - from, end - position), until_wrap);
        const Half *next_keys = keys + block_of(lesser(position + length, end - 1));
        const Segment segment = {keys + at, values + at, next_keys, from, from + length, position - from};
        for (int r = 0; r < count; r += TILE) ATTEND_SEGMENT[lesser(TILE, count - r) - 1](s, rows, r, segment);
        position += length;
    }
    for (int r = 0; r < count; r++) {
        const Floats factor = all(1 / total(rows.denominators[r]));
        for (int v = 0; v < s.head_dim / LANES; v++) ((Floats *)rows.sums[r])[v] *= factor;
    }
}

}  // namespace

EXPORT void *data_of(const Tensor *tensor) { return tensor->data; }

// Writes to the KV cache. Inputs: the table, the step's keys and values, and the two caches.
EXPORT void write_kv_cache(Tensor *out, int thread, int threads, const Settings *s) {
    const PageTable table = {(const int32_t *)out->inputs[0]->data, s->window_cells};
    const Tensor *new_keys = out->inputs[1], *new_values = out->inputs[2];
    int task = 0;
    for (const Entry &entry : table)
        for (int head = 0; head < s->kv_heads; head++) {
            if (task++ % threads != thread) continue;
            for (int token = 0; token < entry.tokens; token++) {
                const int64_t cell = table.cell(entry, entry.position + token), row = entry.row + token;
                const int64_t at = (cell / BLOCK * s->kv_heads + head) * BLOCK * s->head_dim;
                const float *key = (const float *)(new_keys->data + row * new_keys->steps[1]) + head * s->head_dim;
                const float *value = (const float *)(new_values->data + row * new_values->steps[1]) + head * s->head_dim;
                Half *keys = (Half *)out->inputs[3]->data + at + cell % BLOCK;
                Half *values = (Half *)out->inputs[4]->data + at + cell % BLOCK * s->head_dim;
                for (int i = 0; i < s->head_dim; i++) keys[i * BLOCK] = narrow(key[i]), values[i] = narrow(value[i]);
            }
        }
}

// Inputs: the table, the queries, the two caches, and perhaps sinks.
EXPORT void attend(Tensor *out, int thread, int threads, const Settings *s) {
    const PageTable table = {(const int32_t *)out->inputs[0]->data, s->window_cells};
    int task = 0;
    for (const Entry &entry : table) {
        const int rows = entry.tokens * (s->heads / s->kv_heads);
        for (int head = 0; head < s->kv_heads; head++)
            for (int first = 0; first < rows; first += GROUP)
                if (task++ % threads == thread)
                    attend_group(out, *s, table, entry, head, first, lesser(GROUP, rows - first));
    }
}
