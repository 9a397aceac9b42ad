// Attention that follows each request's own pages, so a step costs nothing for the rest of the KV cache.
//
// ggml's would read keys once for each query head and add values up in F16. This reads them once and adds in F32, and
// a token's result is the same whatever else is in the step.
//
// The KV cache is in blocks of 64 cells. Keys are [block][head][value][cell] and values are [block][head][cell][value],
// which makes both halves of attention the same small product.
//
// An Int8 cache has Q8_0's numbers in another order. In each block, a head's codes lie as above, and are followed by
// their F16 scales as [run][cell], where a run is 32 values of a cell. Scales are applied outside the inner loops.
//
// A context is dealt out to 8 partitions in stripes of 128 positions. Each has its own softmax, and they are merged in
// order. So threads can share one KV head when there are few tokens, and the result is that of a single thread.
//
// Latent attention has one cache, which is laid out as values are. A whole cell is the key, and its start is the value.

#include "vectors.h"

namespace {

constexpr int BLOCK = 64;
constexpr int TILE = 6;          // rows whose sums fit in registers
constexpr int GROUP = 8 * TILE;  // rows that share a pass over the cache
constexpr int RUN = 32;          // values of an Int8 cache that share a scale
constexpr int PARTITIONS = 8, STRIPE = 2 * BLOCK;
// Of sums for each of so many rows. With too few in all, each addition would wait for the one before it.
template <int COUNT>
constexpr int VECTORS = REGISTERS == 32 || COUNT <= 2 ? 4 : 2;
constexpr float LOG2_E = 1.44269504f, NEVER = -3e38f;

struct Settings {
    int32_t heads, kv_heads, head_dim, window, window_cells;  // 0 for no window, and for a paged KV cache
    float scale;
    int32_t is_int8, latent_dim;  // 0 if values have a cache of their own

    int value_dim() const { return latent_dim ? latent_dim : head_dim; }
};

template <class Value>
constexpr bool HAS_SCALES = sizeof(Value) == 1;

// Where one head's part of the block that has this cell begins, in values.
template <class Value>
INLINE int64_t block_start(const Settings &s, int64_t cell, int head) {
    const int scales = HAS_SCALES<Value> ? s.head_dim / RUN * sizeof(Half) : 0;
    return (cell / BLOCK * s.kv_heads + head) * BLOCK * (s.head_dim + scales);
}

INLINE Half *scales_of(const Settings &s, const int8_t *block, int run) {
    return (Half *)(block + BLOCK * s.head_dim) + run * BLOCK;
}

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
// With `scales`, the product is multiplied by scales[column], and added to the sums unless it is the first.
// Meanwhile it fetches the same part of the matrix that comes next.
template <int COUNT, int WIDE, class Value>
INLINE void multiply(float *const *sums, const float *keep, const float *const *weights, const Value *matrix,
                     const Value *next, int step, int from, int to, int column, const Half *scales = nullptr) {
    Floats held[COUNT][WIDE];
    UNROLL for (int r = 0; r < COUNT; r++) UNROLL for (int v = 0; v < WIDE; v++)
        held[r][v] = keep ? ((Floats *)(sums[r] + column))[v] * all(keep[r]) : all(0);
    for (int i = from; i < to; i++) {
        UNROLL for (int at = 0; at < WIDE * LANES; at += 64 / sizeof(Value))
            __builtin_prefetch(next + i * step + column + at);
        Floats line[WIDE];
        UNROLL for (int v = 0; v < WIDE; v++) line[v] = widen(matrix + i * step + column + v * LANES);
        UNROLL for (int r = 0; r < COUNT; r++) UNROLL for (int v = 0; v < WIDE; v++)
            held[r][v] = fused(all(weights[r][i]), line[v], held[r][v]);
    }
    UNROLL for (int r = 0; r < COUNT; r++) UNROLL for (int v = 0; v < WIDE; v++) {
        Floats &sum = ((Floats *)(sums[r] + column))[v];
        sum = scales ? fused(held[r][v], widen(scales + column + v * LANES), from ? sum : all(0)) : held[r][v];
    }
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
template <class Value>
struct Segment {
    const Value *keys, *values, *next_keys;
    int from, to, origin;
};

template <int COUNT>
INLINE void score(const Settings &s, float *const *scores, const float *const *queries, const Segment<Half> &segment) {
    for (int column = 0; column < BLOCK; column += VECTORS<COUNT> * LANES)
        multiply<COUNT, VECTORS<COUNT>>(scores, nullptr, queries, segment.keys, segment.values, BLOCK, 0, s.head_dim,
                                        column);
}

template <int COUNT>
INLINE void score(const Settings &s, float *const *scores, const float *const *queries,
                  const Segment<int8_t> &segment) {
    for (int run = 0; run < s.head_dim / RUN; run++)
        for (int column = 0; column < BLOCK; column += VECTORS<COUNT> * LANES) {
            __builtin_prefetch(scales_of(s, segment.values, run) + column);
            multiply<COUNT, VECTORS<COUNT>>(scores, nullptr, queries, segment.keys, segment.values, BLOCK, run * RUN,
                                            (run + 1) * RUN, column, scales_of(s, segment.keys, run));
        }
}

// A latent's values lie side by side, so each score is a dot product. It is long enough to pay for adding the lanes up.
template <int COUNT, class Value>
INLINE void score_latents(const Settings &s, float *const *scores, const float *const *queries,
                          const Segment<Value> &segment) {
    constexpr int CELLS = VECTORS<COUNT>;
    for (int cell = 0; cell < BLOCK; cell += CELLS) {
        Floats held[COUNT][CELLS] = {};
        for (int i = 0; i < s.head_dim; i += LANES) {
            Floats line[CELLS];
            UNROLL for (int v = 0; v < CELLS; v++) {
                line[v] = widen(segment.keys + (cell + v) * s.head_dim + i);
                if constexpr (HAS_SCALES<Value>) {
                    const Half scale = scales_of(s, segment.keys, unsigned(i) / RUN)[cell + v];
                    line[v] *= all(_cvtsh_ss(scale));
                }
            }
            UNROLL for (int r = 0; r < COUNT; r++) UNROLL for (int v = 0; v < CELLS; v++)
                held[r][v] = fused(*(const Floats *)(queries[r] + i), line[v], held[r][v]);
        }
        UNROLL for (int r = 0; r < COUNT; r++) UNROLL for (int v = 0; v < CELLS; v++)
            scores[r][cell + v] = total(held[r][v]);
    }
}

template <int COUNT>
INLINE void add_values(const Settings &s, float *const *sums, const float *keep, const float *const *weights,
                       const Segment<Half> &segment) {
    int column = 0;
    for (; column + VECTORS<COUNT> * LANES <= s.value_dim(); column += VECTORS<COUNT> * LANES)
        multiply<COUNT, VECTORS<COUNT>>(sums, keep, weights, segment.values, segment.next_keys, s.head_dim,
                                        segment.from, segment.to, column);
    for (; column < s.value_dim(); column += LANES)
        multiply<COUNT, 1>(sums, keep, weights, segment.values, segment.next_keys, s.head_dim, segment.from,
                           segment.to, column);
}

// Cells outside the segment may have any scale, even NaN, but their scaled weights are never read.
template <int COUNT>
INLINE void add_values(const Settings &s, float *const *sums, const float *keep, const float *const *weights,
                       const Segment<int8_t> &segment) {
    constexpr int WIDE = VECTORS<COUNT> < RUN / LANES ? VECTORS<COUNT> : RUN / LANES;
    alignas(64) float scaled[COUNT][BLOCK];
    const float *each[COUNT];
    for (int r = 0; r < COUNT; r++) each[r] = scaled[r];
    for (int run = 0; run < s.value_dim() / RUN; run++) {
        UNROLL for (int cell = 0; cell < BLOCK; cell += LANES) {
            if (cell % RUN == 0) __builtin_prefetch(scales_of(s, segment.next_keys, run) + cell);
            const Floats scales = widen(scales_of(s, segment.values, run) + cell);
            UNROLL for (int r = 0; r < COUNT; r++)
                *(Floats *)(scaled[r] + cell) = *(const Floats *)(weights[r] + cell) * scales;
        }
        for (int column = run * RUN; column < (run + 1) * RUN; column += WIDE * LANES)
            multiply<COUNT, WIDE>(sums, keep, each, segment.values, segment.next_keys, s.head_dim, segment.from,
                                  segment.to, column);
    }
}

template <int COUNT, class Value>
void attend_segment(const Settings &s, Rows &rows, int first, const Segment<Value> &segment) {
    alignas(64) float scores[COUNT][BLOCK];
    float *each[COUNT], keep[COUNT];
    for (int r = 0; r < COUNT; r++) each[r] = scores[r];
    if (s.latent_dim) score_latents<COUNT>(s, each, rows.queries + first, segment);
    else score<COUNT>(s, each, rows.queries + first, segment);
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
    add_values<COUNT>(s, rows.sums + first, keep, each, segment);
}

template <class Value>
constexpr decltype(&attend_segment<1, Value>) ATTEND_SEGMENT[TILE] = {
    attend_segment<1, Value>, attend_segment<2, Value>, attend_segment<3, Value>,
    attend_segment<4, Value>, attend_segment<5, Value>, attend_segment<6, Value>};

// The first position from this one on that belongs to a partition.
INLINE int next_in(int partition, int position) {
    const int stripes_ahead = (partition + PARTITIONS - position / STRIPE % PARTITIONS) % PARTITIONS;
    return stripes_ahead ? (position / STRIPE + stripes_ahead) * STRIPE : position;
}

INLINE int first_seen(const Settings &s, int position) { return s.window ? greater(position + 1 - s.window, 0) : 0; }

// A row's result over some of the context is its weighted sum of values, and then these.
struct Softmax {
    float peak, denominator;
};

// In floats, and whole lines of the processor's cache.
INLINE int partial_size(const Settings &s) { return s.value_dim() + 16; }

// Some rows of one request that share a KV head. A request's rows go through that head's query heads for each token.
struct Group {
    const Settings &s;
    const Entry &entry;
    int kv_head, first, count;

    int sharing() const { return s.heads / s.kv_heads; }
    int token(int r) const { return (first + r) / sharing(); }
    int head(int r) const { return kv_head * sharing() + (first + r) % sharing(); }
    int position(int r) const { return entry.position + token(r); }
    int64_t index(int r) const { return int64_t(entry.row + token(r)) * s.heads + head(r); }  // among the step's rows
    int start(int partition) const { return next_in(partition, first_seen(s, position(0))); }
    int end() const { return position(count - 1) + 1; }
};

// Writes each row's result over one partition to partial_of(row).
template <class Value, class Place>
void attend_partition(const Tensor *out, const Group &group, int partition, Place partial_of) {
    const Settings &s = group.s;
    const PageTable table = {(const int32_t *)out->inputs[0]->data, s.window_cells};
    const Tensor *queries = out->inputs[1];
    const Value *keys = (const Value *)out->inputs[2]->data, *values = (const Value *)out->inputs[3]->data;
    Rows rows;
    for (int r = 0; r < group.count; r++) {
        const int64_t row = group.entry.row + group.token(r);
        rows.queries[r] = (const float *)(queries->data + row * queries->steps[2] + group.head(r) * queries->steps[1]);
        rows.sums[r] = partial_of(r);
        __builtin_memset(rows.sums[r], 0, s.value_dim() * sizeof(float));
        rows.peaks[r] = NEVER, rows.denominators[r] = all(0), rows.positions[r] = group.position(r);
    }
    const auto block_of = [&](int position) {
        return block_start<Value>(s, table.cell(group.entry, position), group.kv_head);
    };
    const int end = group.end(), tiles = (group.count + TILE - 1) / TILE, tile = (group.count + tiles - 1) / tiles;
    for (int position = group.start(partition); position < end;) {
        const int64_t at = block_of(position);
        const int from = table.cell(group.entry, position) % BLOCK;
        const int until_wrap = s.window_cells ? s.window_cells - position % s.window_cells : BLOCK;
        const int length = lesser(lesser(BLOCK - from, end - position), lesser(until_wrap, STRIPE - position % STRIPE));
        const int next = next_in(partition, position + length);
        const Value *next_keys = keys + block_of(lesser(next, end - 1));
        const Segment<Value> segment = {keys + at, values + at, next_keys, from, from + length, position - from};
        for (int r = 0; r < group.count; r += tile)
            ATTEND_SEGMENT<Value>[lesser(tile, group.count - r) - 1](s, rows, r, segment);
        position = next;
    }
    for (int r = 0; r < group.count; r++)
        *(Softmax *)(rows.sums[r] + s.value_dim()) = {rows.peaks[r], total(rows.denominators[r])};
}

// Begins a row's result, which then has only its sink, if there are sinks.
Softmax begin_row(const Settings &s, float *sums, const Tensor *sinks, int head) {
    __builtin_memset(sums, 0, s.value_dim() * sizeof(float));
    return sinks ? Softmax{((const float *)sinks->data)[head] * LOG2_E, 1} : Softmax{NEVER, 0};
}

// A partition of which the row saw nothing changes no bit, so it makes no difference whether that one is merged.
void merge(const Settings &s, float *sums, Softmax &whole, const float *partial) {
    const Softmax &part = *(const Softmax *)(partial + s.value_dim());
    const float peak = part.peak > whole.peak ? part.peak : whole.peak;
    const Floats kept = power_of_two(all(whole.peak - peak)), added = power_of_two(all(part.peak - peak));
    for (int v = 0; v < s.value_dim() / LANES; v++)
        ((Floats *)sums)[v] = fused(((const Floats *)partial)[v], added, ((Floats *)sums)[v] * kept);
    whole = {peak, whole.denominator * kept[0] + part.denominator * added[0]};
}

void finish_row(const Settings &s, float *sums, const Softmax &whole) {
    const Floats factor = all(1 / whole.denominator);
    for (int v = 0; v < s.value_dim() / LANES; v++) ((Floats *)sums)[v] *= factor;
}

template <class Value>
void attend_group(Tensor *out, const Group &group) {
    const Settings &s = group.s;
    float *partials = (float *)__builtin_alloca_with_align(group.count * partial_size(s) * sizeof(float), 512);
    const auto partial_of = [&](int r) { return partials + r * partial_size(s); };
    const auto sums_of = [&](int r) { return (float *)out->data + group.index(r) * s.value_dim(); };
    Softmax wholes[GROUP];
    for (int r = 0; r < group.count; r++) wholes[r] = begin_row(s, sums_of(r), out->inputs[4], group.head(r));
    for (int partition = 0; partition < PARTITIONS; partition++) {
        if (group.start(partition) >= group.end()) continue;
        attend_partition<Value>(out, group, partition, partial_of);
        for (int r = 0; r < group.count; r++) merge(s, sums_of(r), wholes[r], partial_of(r));
    }
    for (int r = 0; r < group.count; r++) finish_row(s, sums_of(r), wholes[r]);
}

template <class Visit>
void for_each_group(const Settings &s, const Tensor *table, Visit visit) {
    for (const Entry &entry : PageTable{(const int32_t *)table->data, s.window_cells}) {
        const int rows = entry.tokens * (s.heads / s.kv_heads);
        for (int kv_head = 0; kv_head < s.kv_heads; kv_head++)
            for (int first = 0; first < rows; first += GROUP)
                visit(Group{s, entry, kv_head, first, lesser(GROUP, rows - first)});
    }
}

// Writes one head of a token into a block. Its values go `step` apart, from `first` on.
void store(const Settings &s, const float *head, Half *block, int first, int step, int) {
    for (int i = 0; i < s.head_dim; i++) block[first + i * step] = narrow(head[i]);
}

void store(const Settings &s, const float *head, int8_t *block, int first, int step, int cell) {
    for (int run = 0; run < s.head_dim / RUN; run++) {
        const Floats *values = (const Floats *)(head + run * RUN);
        Floats sizes = all(0);
        UNROLL for (int v = 0; v < RUN / LANES; v++) {
            const Floats size = values[v] > -values[v] ? values[v] : -values[v];
            sizes = sizes > size ? sizes : size;
        }
        const float largest = highest(sizes);
        scales_of(s, block, run)[cell] = narrow(largest / 127);
        const Floats factor = all(largest ? 127 / largest : 0);
        for (int v = 0; v < RUN / LANES; v++) {
            const Ints codes = nearest(values[v] * factor);
            UNROLL for (int i = 0; i < LANES; i++) block[first + (run * RUN + v * LANES + i) * step] = codes[i];
        }
    }
}

template <class Value>
void write_head(Tensor *out, const Settings &s, const PageTable &table, const Entry &entry, int head) {
    const Tensor *new_keys = out->inputs[1], *new_values = out->inputs[2];
    for (int token = 0; token < entry.tokens; token++) {
        const int64_t cell = table.cell(entry, entry.position + token), row = entry.row + token;
        const int64_t at = block_start<Value>(s, cell, head);
        const int own = cell % BLOCK;
        const float *key = (const float *)(new_keys->data + row * new_keys->steps[1]) + head * s.head_dim;
        if (s.latent_dim) {
            store(s, key, (Value *)out->inputs[2]->data + at, own * s.head_dim, 1, own);
            continue;
        }
        const float *value = (const float *)(new_values->data + row * new_values->steps[1]) + head * s.head_dim;
        store(s, key, (Value *)out->inputs[3]->data + at, own, BLOCK, own);
        store(s, value, (Value *)out->inputs[4]->data + at, own * s.head_dim, 1, own);
    }
}

}  // namespace

EXPORT void *data_of(const Tensor *tensor) { return tensor->data; }

// Writes to the KV cache. Inputs: the table, the step's keys and values or its latents, and their caches.
EXPORT void write_kv_cache(Tensor *out, int thread, int threads, const Settings *s) {
    const PageTable table = {(const int32_t *)out->inputs[0]->data, s->window_cells};
    const auto write = s->is_int8 ? write_head<int8_t> : write_head<Half>;
    int task = 0;
    for (const Entry &entry : table)
        for (int head = 0; head < s->kv_heads; head++)
            if (task++ % threads == thread) write(out, *s, table, entry, head);
}

// Inputs: the table, the queries, the caches of keys and of values, and perhaps sinks.
EXPORT void attend(Tensor *out, int thread, int threads, const Settings *s) {
    int task = 0;
    for_each_group(*s, out->inputs[0], [&](const Group &group) {
        if (task++ % threads != thread) return;
        s->is_int8 ? attend_group<int8_t>(out, group) : attend_group<Half>(out, group);
    });
}

EXPORT int attention_lanes() { return LANES; }
EXPORT int partials_size(const Settings *s) { return PARTITIONS * partial_size(*s); }

// The first half of `attend` for a few tokens. It has the same inputs but for sinks, and gives each row's partials.
EXPORT void attend_partitions(Tensor *out, int thread, int threads, const Settings *s) {
    int task = 0;
    for (int partition = 0; partition < PARTITIONS; partition++)
        for_each_group(*s, out->inputs[0], [&](const Group &group) {
            if (group.start(partition) >= group.end() || task++ % threads != thread) return;
            const auto partial_of = [&](int r) {
                return (float *)out->data + (group.index(r) * PARTITIONS + partition) * partial_size(*s);
            };
            s->is_int8 ? attend_partition<int8_t>(out, group, partition, partial_of)
                       : attend_partition<Half>(out, group, partition, partial_of);
        });
}

// The second half. Inputs: the table, the partials, and perhaps sinks.
EXPORT void merge_partitions(Tensor *out, int thread, int threads, const Settings *s) {
    int task = 0;
    for_each_group(*s, out->inputs[0], [&](const Group &group) {
        if (task++ % threads != thread) return;
        for (int r = 0; r < group.count; r++) {
            float *sums = (float *)out->data + group.index(r) * s->value_dim();
            const float *partials = (const float *)out->inputs[1]->data + group.index(r) * partials_size(s);
            Softmax whole = begin_row(*s, sums, out->inputs[2], group.head(r));
            for (int partition = 0; partition < PARTITIONS; partition++)
                if (group.start(partition) < group.end())
                    merge(*s, sums, whole, partials + partition * partial_size(*s));
            finish_row(*s, sums, whole);
        }
    });
}
