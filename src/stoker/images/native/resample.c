/* Image.resize, one axis at a time.
 *
 * Weights are computed in doubles and rounded to 22 fractional bits, as Pillow's are. The sums
 * are then integers, exact in any order, which leaves vector code free to regroup them.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define FRACTION_BITS 22
#define HALF (1 << (FRACTION_BITS - 1))

/* Every output reads `taps` inputs from `first[output]` on. Unused taps weigh zero. */
typedef struct {
    int taps;
    int *first;
    int32_t *values;
} Weights;

static double sinc(double x) {
    const double angle = x * 3.14159265358979323846;
    return x == 0.0 ? 1.0 : sin(angle) / angle;
}

INLINE double response(int filter, double x) {
    const double distance = fabs(x);
    switch (filter) {
    case BILINEAR:
        return distance < 1.0 ? 1.0 - distance : 0.0;
    case BICUBIC:
        if (distance < 1.0) return (1.5 * distance - 2.5) * distance * distance + 1.0;
        return distance < 2.0 ? (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5 : 0.0;
    case LANCZOS:
        return x >= -3.0 && x < 3.0 ? sinc(x) * sinc(x / 3.0) : 0.0;
    default:
        return x > -0.5 && x <= 0.5;
    }
}

INLINE double scale_of(Axis axis) { return (double)axis.in_size / axis.out_size; }
INLINE double stretch_of(Axis axis) { return axis.in_size > axis.out_size ? scale_of(axis) : 1.0; }

void resample_support(Axis axis, int start, int stop, int *low, int *high) {
    static const double radii[] = {[LANCZOS] = 3.0, [BILINEAR] = 1.0, [BICUBIC] = 2.0, [BOX] = 0.5};
    const double scale = scale_of(axis), radius = radii[axis.filter] * stretch_of(axis);
    *low = max_int((int)((start + 0.5) * scale - radius + 0.5), 0);
    *high = min_int((int)((stop - 0.5) * scale + radius + 0.5), axis.in_size);
}

static bool make_weights(Weights *weights, Axis axis, int in_start, int inputs, int out_start,
                         int outputs) {
    int taps = 1, low, high;
    for (int i = out_start; i < out_start + outputs; i++) {
        resample_support(axis, i, i + 1, &low, &high);
        taps = max_int(taps, high - low);
    }
    /* The AVX2 passes take taps in pairs. */
    weights->taps = taps = min_int(taps + taps % 2, inputs);
    weights->first = malloc(sizeof(int) * outputs);
    weights->values = calloc((size_t)outputs * taps, sizeof(int32_t));
    double *real = malloc(sizeof(double) * taps);
    const bool allocated = weights->first && weights->values && real;
    const double scale = scale_of(axis), shrink = 1.0 / stretch_of(axis);
    for (int i = 0; allocated && i < outputs; i++) {
        resample_support(axis, out_start + i, out_start + i + 1, &low, &high);
        const double center = (out_start + i + 0.5) * scale;
        double total = 0.0;
        for (int at = low; at < high; at++)
            total += real[at - low] = response(axis.filter, (at - center + 0.5) * shrink);
        weights->first[i] = min_int(low - in_start, inputs - taps);
        int32_t *values = weights->values + (size_t)i * taps + (low - in_start - weights->first[i]);
        for (int tap = 0; tap < high - low; tap++) {
            const double share = total == 0.0 ? real[tap] : real[tap] / total;
            values[tap] = (int32_t)(share * (1 << FRACTION_BITS) + copysign(0.5, share));
        }
    }
    free(real);
    return allocated;
}

INLINE uint8_t to_byte(int32_t sum) { return (uint8_t)clamp(sum >> FRACTION_BITS, 0, 255); }

static void vertical_portable(const Plane *in, const Plane *out, const Weights *weights) {
    enum { BLOCK = 256 };
    const int bytes = out->width * out->depth;
    const uint8_t last_of_four = out->depth == 4 ? 0 : 255;
    for (int y = 0; y < out->height; y++) {
        const int32_t *values = weights->values + (size_t)y * weights->taps;
        for (int x = 0; x < bytes; x += BLOCK) {
            const int count = min_int(BLOCK, bytes - x);
            int32_t sums[BLOCK];
            for (int i = 0; i < count; i++) sums[i] = HALF;
            for (int tap = 0; tap < weights->taps; tap++) {
                const uint8_t *source = row_of(in, weights->first[y] + tap) + x;
                for (int i = 0; i < count; i++) sums[i] += source[i] * values[tap];
            }
            uint8_t *target = row_of(out, y) + x;
            for (int i = 0; i < count; i++)
                target[i] = to_byte(sums[i]) & (i % 4 == 3 ? last_of_four : 255);
        }
    }
}

INLINE void horizontal_portable(const Plane *in, const Plane *out, const Weights *weights,
                                const int depth) {
    const int taps = weights->taps, width = out->width;
    for (int y = 0; y < out->height; y++) {
        const uint8_t *row = row_of(in, y);
        uint8_t *restrict target = row_of(out, y);
        for (int x = 0; x < width; x++) {
            const int32_t *values = weights->values + (size_t)x * taps;
            const uint8_t *source = row + weights->first[x] * depth;
            int32_t sums[4] = {HALF, HALF, HALF, HALF};
            for (int tap = 0; tap < taps; tap++)
                for (int c = 0; c < depth; c++) sums[c] += source[tap * depth + c] * values[tap];
            for (int c = 0; c < depth; c++) target[x * depth + c] = c == 3 ? 0 : to_byte(sums[c]);
        }
    }
}

#ifdef __x86_64__
#include <immintrin.h>

/* vpmaddwd multiplies 16-bit pairs, so a weight is split into high * 2048 + low. Each pair of
 * weights is rewritten in place as a pair of highs and a pair of lows. */
#define LOW_BITS 11

static void split_pairs(int32_t *values, size_t count) {
    const uint32_t mask = (1 << LOW_BITS) - 1;
    for (size_t i = 0; i < count; i += 2) {
        const int32_t a = values[i], b = values[i + 1];
        values[i] = (int32_t)((uint16_t)(a >> LOW_BITS) | (uint32_t)(b >> LOW_BITS) << 16);
        values[i + 1] = (int32_t)((a & mask) | (b & mask) << 16);
    }
}

typedef struct {
    __m256i high, low;
} Sum;

AVX2 INLINE Sum start_sum(void) { return (Sum){_mm256_setzero_si256(), _mm256_set1_epi32(HALF)}; }

AVX2 INLINE Sum add_pair(Sum sum, __m256i pairs, const int32_t *values) {
    const __m256i high = _mm256_madd_epi16(pairs, _mm256_set1_epi32(values[0]));
    const __m256i low = _mm256_madd_epi16(pairs, _mm256_set1_epi32(values[1]));
    return (Sum){_mm256_add_epi32(sum.high, high), _mm256_add_epi32(sum.low, low)};
}

AVX2 INLINE __m256i finish(Sum sum) {
    const __m256i whole = _mm256_add_epi32(_mm256_slli_epi32(sum.high, LOW_BITS), sum.low);
    return _mm256_srai_epi32(whole, FRACTION_BITS);
}

AVX2 INLINE __m256i to_bytes(Sum a, Sum b, Sum c, Sum d) {
    return _mm256_packus_epi16(_mm256_packs_epi32(finish(a), finish(b)),
                               _mm256_packs_epi32(finish(c), finish(d)));
}

/* Rows have at least 32 bytes. The last block of a row overlaps the one before. */
AVX2 static void vertical_avx2(const Plane *in, const Plane *out, const Weights *weights) {
    const int bytes = out->width * out->depth, taps = weights->taps;
    const ptrdiff_t stride = in->stride;
    const __m256i zero = _mm256_setzero_si256();
    const __m256i keep = _mm256_set1_epi32(out->depth == 4 ? 0x00FFFFFF : -1);
    for (int y = 0; y < out->height; y++) {
        const int32_t *values = weights->values + (size_t)y * taps;
        const uint8_t *rows = row_of(in, weights->first[y]);
        uint8_t *target = row_of(out, y);
        for (int block = 0; block < bytes; block += 32) {
            const int x = min_int(block, bytes - 32);
            Sum a = start_sum(), b = a, c = a, d = a;
            for (int tap = 0; tap < taps; tap += 2) {
                const uint8_t *source = rows + tap * stride + x;
                const __m256i upper = _mm256_loadu_si256((const __m256i *)source);
                const __m256i lower = _mm256_loadu_si256((const __m256i *)(source + stride));
                const __m256i left = _mm256_unpacklo_epi8(upper, lower);
                const __m256i right = _mm256_unpackhi_epi8(upper, lower);
                a = add_pair(a, _mm256_unpacklo_epi8(left, zero), values + tap);
                b = add_pair(b, _mm256_unpackhi_epi8(left, zero), values + tap);
                c = add_pair(c, _mm256_unpacklo_epi8(right, zero), values + tap);
                d = add_pair(d, _mm256_unpackhi_epi8(right, zero), values + tap);
            }
            const __m256i pixels = _mm256_and_si256(to_bytes(a, b, c, d), keep);
            _mm256_storeu_si256((__m256i *)(target + x), pixels);
        }
    }
}

/* Eight rows at a time. They are first laid out by column, each channel beside that of the next
 * column, so that one load holds a pair of taps for all eight. */
typedef struct {
    __m256i red, green, blue;
} Column;

AVX2 INLINE void transpose_8x8(__m256i *m) {
    __m256i pairs[8], quads[8];
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_epi32(m[i], m[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_epi32(m[i], m[i + 1]);
    }
    for (int i = 0; i < 8; i += 4)
        for (int j = 0; j < 2; j++) {
            quads[i + 2 * j] = _mm256_unpacklo_epi64(pairs[i + j], pairs[i + j + 2]);
            quads[i + 2 * j + 1] = _mm256_unpackhi_epi64(pairs[i + j], pairs[i + j + 2]);
        }
    for (int i = 0; i < 4; i++) {
        m[i] = _mm256_permute2x128_si256(quads[i], quads[i + 4], 0x20);
        m[i + 4] = _mm256_permute2x128_si256(quads[i], quads[i + 4], 0x31);
    }
}

AVX2 INLINE Column pair_up(__m256i left, __m256i right) {
    const __m256i bytes = _mm256_set1_epi16(255);
    const __m256i red_green = _mm256_blend_epi16(left, _mm256_slli_epi32(right, 16), 0xAA);
    const __m256i blue_padding = _mm256_blend_epi16(_mm256_srli_epi32(left, 16), right, 0xAA);
    return (Column){_mm256_and_si256(red_green, bytes), _mm256_srli_epi16(red_green, 8),
                    _mm256_and_si256(blue_padding, bytes)};
}

AVX2 INLINE void lay_out_columns(const Plane *in, int y, Column *columns) {
    const int width = in->width;
    /* Blocks are seven columns apart, since the eighth has no right neighbor yet. */
    for (int block = 0; block < width - 1; block += 7) {
        const int x = min_int(block, width - 8);
        __m256i m[8];
        for (int i = 0; i < 8; i++)
            m[i] = _mm256_loadu_si256((const __m256i *)(row_of(in, y + i) + 4 * x));
        transpose_8x8(m);
        for (int i = 0; i < 7; i++) columns[x + i] = pair_up(m[i], m[i + 1]);
    }
}

AVX2 INLINE __m256i resample_column(const Column *columns, const int32_t *values, int taps) {
    const __m256i by_pixel = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 4, 8, -1, 1, 5, 9, -1, 2, 6, 10, -1, 3, 7, 11, -1));
    Sum red = start_sum(), green = red, blue = red;
    for (int tap = 0; tap < taps; tap += 2) {
        red = add_pair(red, columns[tap].red, values + tap);
        green = add_pair(green, columns[tap].green, values + tap);
        blue = add_pair(blue, columns[tap].blue, values + tap);
    }
    return _mm256_shuffle_epi8(to_bytes(red, green, blue, blue), by_pixel);
}

/* Both planes have depth 4 and are at least 8 by 8. The last blocks overlap the ones before. */
AVX2 static bool horizontal_avx2(const Plane *in, const Plane *out, const Weights *weights) {
    const int taps = weights->taps, width = out->width;
    void *memory;
    if (posix_memalign(&memory, sizeof(__m256i), sizeof(Column) * in->width)) return false;
    Column *columns = memory;
    for (int band = 0; band < out->height; band += 8) {
        const int y = min_int(band, out->height - 8);
        lay_out_columns(in, y, columns);
        for (int block = 0; block < width; block += 8) {
            const int x = min_int(block, width - 8);
            __m256i m[8];
            for (int i = 0; i < 8; i++)
                m[i] = resample_column(columns + weights->first[x + i],
                                       weights->values + (size_t)(x + i) * taps, taps);
            transpose_8x8(m);
            for (int i = 0; i < 8; i++)
                _mm256_storeu_si256((__m256i *)(row_of(out, y + i) + 4 * x), m[i]);
        }
    }
    free(memory);
    return true;
}
#endif

static bool apply(const Plane *in, const Plane *out, bool vertical, const Weights *weights) {
#ifdef __x86_64__
    const bool paired = use_avx2 && weights->taps % 2 == 0;
    if (paired && vertical && out->width * out->depth >= 32) {
        split_pairs(weights->values, (size_t)out->height * weights->taps);
        vertical_avx2(in, out, weights);
        return true;
    }
    const int shortest = min_int(out->height, min_int(in->width, out->width));
    if (paired && !vertical && out->depth == 4 && shortest >= 8) {
        split_pairs(weights->values, (size_t)out->width * weights->taps);
        return horizontal_avx2(in, out, weights);
    }
#endif
    if (vertical) vertical_portable(in, out, weights);
    else if (out->depth == 4) horizontal_portable(in, out, weights, 4);
    else horizontal_portable(in, out, weights, 1);
    return true;
}

bool resample(const Plane *in, const Plane *out, bool vertical, Axis axis, int in_start,
              int out_start) {
    const int inputs = vertical ? in->height : in->width;
    const int outputs = vertical ? out->height : out->width;
    Weights weights;
    const bool done = make_weights(&weights, axis, in_start, inputs, out_start, outputs) &&
                      apply(in, out, vertical, &weights);
    free(weights.first);
    free(weights.values);
    return done;
}
