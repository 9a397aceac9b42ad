// Attention that follows each request's own pages, so a step costs nothing for the rest of the cache.
//
// ggml's would read keys once for each query head and add values up in F16. This reads them once and adds in F32, and
// a token's result is the same whatever else is in the step.
//
// The cache is in blocks of 64 cells. Keys are [block][head][value][cell] and values are [block][head][cell][value],
// which makes both halves of attention the same small product.

#include "vectors.h"

namespace {

constexpr int BLOCK = 64;
constexpr int TILE = 6;          // rows whose sums fit in registers
constexpr int VECTORS = 2;       // for each of them
constexpr int GROUP = 8 * TILE;  // rows that share a pass over the cache
constexpr float LOG2_E = 1.44269504f, NEVER = -3e38f;

struct Settings {
    int32_t heads, key_heads, dim, window, ring;  // 0 for no window, or for pages in place of a ring
    float scale;
};

// A step's table has the number of seats, the seats, and then their pages.
struct Seat {
    int32_t row, tokens, position, slot, pages;
};

struct Table {
    const int32_t *numbers;
    int ring;

    const Seat *begin() const { return (const Seat *)(numbers + 1); }
    const Seat *end() const { return begin() + numbers[0]; }

    int64_t cell(const Seat &seat, int position) const {
        if (ring) return int64_t(seat.slot) * ring + position % ring;
        return int64_t(numbers[seat.pages + position / BLOCK]) * BLOCK + position % BLOCK;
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
    Floats shares[GROUP];
    float peaks[GROUP];
    int positions[GROUP];
};

// The cells `from` to `to` of a block. Its first cell would stand at position `origin`.
struct Stretch {
    const Half *keys, *values, *next_keys;
    int from, to, origin;
};

template <int COUNT>
void take_in(const Settings &s, Rows &rows, int first, const Stretch &stretch) {
    alignas(64) float scores[COUNT][BLOCK];
    float *each[COUNT], keep[COUNT];
    for (int r = 0; r < COUNT; r++) each[r] = scores[r];
    for (int column = 0; column < BLOCK; column += VECTORS * LANES)
        multiply<COUNT, VECTORS>(each, nullptr, rows.queries + first, stretch.keys, stretch.values, BLOCK, 0, s.dim, column);
    UNROLL for (int r = 0; r < COUNT; r++) {
        const int own = rows.positions[first + r] - stretch.origin;
        const int from = s.window ? greater(stretch.from, own + 1 - s.window) : stretch.from;
        const int to = lesser(stretch.to, own + 1);
        Floats *line = (Floats *)scores[r], top = all(rows.peaks[first + r]);
        UNROLL for (int v = 0; v < BLOCK / LANES; v++) {
            // Chosen, not added, so that nothing in other cells can show: they may hold another request's NaN.
            const Ints cell = LANE + v * LANES;
            line[v] = (cell >= from) & (cell < to) ? line[v] * all(s.scale * LOG2_E) : all(-__builtin_inff());
            top = line[v] > top ? line[v] : top;
        }
        const float peak = highest(top);
        const Floats kept = power_of_two(all(rows.peaks[first + r] - peak));
        Floats shares = rows.shares[first + r] * kept;
        UNROLL for (int v = 0; v < BLOCK / LANES; v++) shares += line[v] = power_of_two(line[v] - all(peak));
        rows.shares[first + r] = shares, rows.peaks[first + r] = peak, keep[r] = kept[0];
    }
    int column = 0;
    for (; column + VECTORS * LANES <= s.dim; column += VECTORS * LANES)
        multiply<COUNT, VECTORS>(rows.sums + first, keep, each, stretch.values, stretch.next_keys, s.dim,
                                 stretch.from, stretch.to, column);
    for (; column < s.dim; column += LANES)
        multiply<COUNT, 1>(rows.sums + first, keep, each, stretch.values, stretch.next_keys, s.dim,
                           stretch.from, stretch.to, column);
}

constexpr decltype(&take_in<1>) TAKE_IN[TILE] = {take_in<1>, take_in<2>, take_in<3>, take_in<4>, take_in<5>, take_in<6>};

void attend_group(Tensor *out, const Settings &s, const Table &table, const Seat &seat, int key_head, int first, int count) {
    const Tensor *queries = out->inputs[1], *sinks = out->inputs[4];
    const Half *keys = (const Half *)out->inputs[2]->data, *values = (const Half *)out->inputs[3]->data;
    const int sharing = s.heads / s.key_heads;
    Rows rows;
    for (int r = 0; r < count; r++) {
        const int token = (first + r) / sharing, head = key_head * sharing + (first + r) % sharing;
        const int64_t row = seat.row + token;
        rows.queries[r] = (const float *)(queries->data + row * queries->steps[2] + head * queries->steps[1]);
        rows.sums[r] = (float *)out->data + (row * s.heads + head) * s.dim;
        __builtin_memset(rows.sums[r], 0, s.dim * sizeof(float));
        rows.peaks[r] = sinks ? ((const float *)sinks->data)[head] * LOG2_E : NEVER;
        rows.shares[r] = all(0), rows.shares[r][0] = sinks != nullptr;
        rows.positions[r] = seat.position + token;
    }
    const auto block_of = [&](int position) {
        return (table.cell(seat, position) / BLOCK * s.key_heads + key_head) * BLOCK * s.dim;
    };
    const int end = rows.positions[count - 1] + 1;
    for (int position = s.window ? greater(rows.positions[0] + 1 - s.window, 0) : 0; position < end;) {
        const int64_t at = block_of(position);
        const int from = table.cell(seat, position) % BLOCK;
        const int length = lesser(lesser(BLOCK - from, end - position), s.ring ? s.ring - position % s.ring : BLOCK);
        const Half *next_keys = keys + block_of(lesser(position + length, end - 1));
        const Stretch stretch = {keys + at, values + at, next_keys, from, from + length, position - from};
        for (int r = 0; r < count; r += TILE) TAKE_IN[lesser(TILE, count - r) - 1](s, rows, r, stretch);
        position += length;
    }
    for (int r = 0; r < count; r++) {
        const Floats factor = all(1 / total(rows.shares[r]));
        for (int v = 0; v < s.dim / LANES; v++) ((Floats *)rows.sums[r])[v] *= factor;
    }
}

}  // namespace

EXPORT void *data_of(const Tensor *tensor) { return tensor->data; }

// Inputs: the table, the step's keys and values, and the two caches.
EXPORT void remember(Tensor *out, int thread, int threads, const Settings *s) {
    const Table table = {(const int32_t *)out->inputs[0]->data, s->ring};
    const Tensor *new_keys = out->inputs[1], *new_values = out->inputs[2];
    int turn = 0;
    for (const Seat &seat : table)
        for (int head = 0; head < s->key_heads; head++) {
            if (turn++ % threads != thread) continue;
            for (int token = 0; token < seat.tokens; token++) {
                const int64_t cell = table.cell(seat, seat.position + token), row = seat.row + token;
                const int64_t at = (cell / BLOCK * s->key_heads + head) * BLOCK * s->dim;
                const float *key = (const float *)(new_keys->data + row * new_keys->steps[1]) + head * s->dim;
                const float *value = (const float *)(new_values->data + row * new_values->steps[1]) + head * s->dim;
                Half *keys = (Half *)out->inputs[3]->data + at + cell % BLOCK;
                Half *values = (Half *)out->inputs[4]->data + at + cell % BLOCK * s->dim;
                for (int i = 0; i < s->dim; i++) keys[i * BLOCK] = narrow(key[i]), values[i] = narrow(value[i]);
            }
        }
}

// Inputs: the table, the queries, the two caches, and perhaps sinks.
EXPORT void attend(Tensor *out, int thread, int threads, const Settings *s) {
    const Table table = {(const int32_t *)out->inputs[0]->data, s->ring};
    int turn = 0;
    for (const Seat &seat : table) {
        const int rows = seat.tokens * (s->heads / s->key_heads);
        for (int head = 0; head < s->key_heads; head++)
            for (int first = 0; first < rows; first += GROUP)
                if (turn++ % threads == thread)
                    attend_group(out, *s, table, seat, head, first, lesser(GROUP, rows - first));
    }
}
