/* Moves pixels between Pillow's layout, numpy's and torch's. */
#include <string.h>

#include "kernels.h"

bool use_avx2;

INLINE void gather_pixels(const uint8_t *in, ptrdiff_t row_step, ptrdiff_t pixel_step,
                          const Plane *out, const int depth) {
    const int width = out->width;
    /* A transposed image is read in strips, so that the cache lines of a strip are reused. */
    const int strip = pixel_step == -depth ? width : 32;
    for (int left = 0; left < width; left += strip)
        for (int y = 0; y < out->height; y++) {
            const uint8_t *source = in + y * row_step;
            uint8_t *restrict target = row_of(out, y);
            if (pixel_step == -depth)
                for (ptrdiff_t x = 0; x < width; x++)
                    memcpy(target + x * depth, source - x * depth, depth);
            else
                for (ptrdiff_t x = left; x < min_int(left + strip, width); x++)
                    memcpy(target + x * depth, source + x * pixel_step, depth);
        }
}

INLINE void gather_body(const uint8_t *in, ptrdiff_t row_step, ptrdiff_t pixel_step,
                        const Plane *out) {
    if (pixel_step == out->depth)
        for (int y = 0; y < out->height; y++)
            memcpy(row_of(out, y), in + y * row_step, out->width * out->depth);
    else if (out->depth == 4) gather_pixels(in, row_step, pixel_step, out, 4);
    else gather_pixels(in, row_step, pixel_step, out, 1);
}
DISPATCH(gather, (const uint8_t *in, ptrdiff_t row_step, ptrdiff_t pixel_step, const Plane *out),
         (in, row_step, pixel_step, out))

INLINE void add_padding_body(const uint8_t *in, ptrdiff_t row_step, const Plane *out) {
    const ptrdiff_t width = out->width;
    for (int y = 0; y < out->height; y++, in += row_step) {
        uint32_t *restrict target = (uint32_t *)row_of(out, y);
        for (ptrdiff_t x = 0; x < width; x++)
            target[x] = in[3 * x] | in[3 * x + 1] << 8 | in[3 * x + 2] << 16 | 0xFF000000u;
    }
}
DISPATCH(add_padding, (const uint8_t *in, ptrdiff_t row_step, const Plane *out), (in, row_step, out))

INLINE void drop_padding_body(const Plane *in, uint8_t *restrict out) {
    const ptrdiff_t width = in->width;
    for (int y = 0; y < in->height; y++) {
        const uint8_t *source = row_of(in, y);
        if (in->depth == 1) memcpy(out + y * width, source, width);
        else
            for (ptrdiff_t x = 0; x < width; x++)
                for (int c = 0; c < 3; c++) out[3 * (y * width + x) + c] = source[4 * x + c];
    }
}
DISPATCH(drop_padding, (const Plane *in, uint8_t *out), (in, out))

typedef float Floats __attribute__((vector_size(16), aligned(4)));

/* Four at a time, since the stores are what limits it. */
INLINE void look_up_row(const uint8_t *in, int depth, const float *table, float *out, size_t width) {
    size_t x = 0;
    for (; x + 4 <= width; x += 4, in += 4 * depth)
        *(Floats *)(out + x) = (Floats){table[in[0]], table[in[depth]], table[in[2 * depth]],
                                        table[in[3 * depth]]};
    for (; x < width; x++, in += depth) out[x] = table[*in];
}

void look_up(const Plane *in, const float *restrict table, float *restrict out, bool interleaved) {
    const size_t width = in->width, pixels = width * in->height;
    for (int y = 0; y < in->height; y++) {
        const uint8_t *source = row_of(in, y);
        if (in->depth == 1) look_up_row(source, 1, table, out + y * width, width);
        else if (interleaved)
            for (size_t x = 0; x < width; x++)
                for (int c = 0; c < 3; c++)
                    out[3 * (y * width + x) + c] = table[256 * c + source[4 * x + c]];
        else
            for (int c = 0; c < 3; c++)
                look_up_row(source + c, 4, table + 256 * c, out + c * pixels + y * width, width);
    }
}

/* An interleaved image has three channels. */
INLINE void normalize_body(const float *in, float *restrict out, size_t pixels, int channels,
                           bool interleaved, const float *mean, const float *std) {
    if (interleaved)
        for (size_t i = 0; i < pixels; i++)
            for (int c = 0; c < 3; c++) out[3 * i + c] = (in[3 * i + c] - mean[c]) / std[c];
    else
        for (int c = 0; c < channels; c++)
            for (size_t i = c * pixels; i < (c + 1) * pixels; i++) out[i] = (in[i] - mean[c]) / std[c];
}
DISPATCH(normalize,
         (const float *in, float *out, size_t pixels, int channels, bool interleaved,
          const float *mean, const float *std),
         (in, out, pixels, channels, interleaved, mean, std))

INLINE void deinterleave_body(const float *restrict in, float *restrict out, size_t pixels) {
    for (size_t i = 0; i < pixels; i++)
        for (int c = 0; c < 3; c++) out[c * pixels + i] = in[3 * i + c];
}
DISPATCH(deinterleave, (const float *in, float *out, size_t pixels), (in, out, pixels))
