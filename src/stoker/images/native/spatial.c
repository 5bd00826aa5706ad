/* Image.filter with a 3x3 kernel, and Image.transform with an affine matrix.
 *
 * Both round in floating point, so the operations keep Pillow's order.
 */
#include <string.h>

#include "kernels.h"

INLINE float weigh_row(const uint8_t *middle, const float *weights) {
    return middle[-4] * weights[0] + middle[0] * weights[1] + middle[4] * weights[2];
}

/* The weights go from the bottom row to the top. The border is copied. */
INLINE void convolve_body(const Plane *in, const Plane *out, const float *weights, float offset) {
    const int bytes = 4 * in->width;
    float w[9];
    memcpy(w, weights, sizeof w);
    for (int y = 0; y < in->height; y++) {
        const uint8_t *level = row_of(in, y);
        uint8_t *restrict target = row_of(out, y);
        memcpy(target, level, bytes);
        if (y == 0 || y == in->height - 1) continue;
        const uint8_t *above = row_of(in, y - 1), *below = row_of(in, y + 1);
        for (int x = 4; x < bytes - 4; x++) {
            const float sum = offset + 0.5f + weigh_row(below + x, w) +
                              weigh_row(level + x, w + 3) + weigh_row(above + x, w + 6);
            target[x] = clamp((int)sum, 0, 255) & -(x % 4 != 3);
        }
    }
}
DISPATCH(convolve, (const Plane *in, const Plane *out, const float *weights, float offset),
         (in, out, weights, offset))

/* A row is done in blocks. The neighbors of a block's pixels are fetched one by one, and the
 * arithmetic then runs along the block. */
enum { BLOCK = 64 };

#define CUBIC(a, b, c, d, t) \
    ((b) + (t) * (((c) - (a)) + (t) * ((2 * ((a) - (b)) + (c) - (d)) + (t) * ((b) - (a) - (c) + (d)))))

INLINE double along_row(uint32_t (*row)[BLOCK], int i, int shift, double t, const int taps) {
    const int a = row[0][i] >> shift & 255, b = row[1][i] >> shift & 255;
    if (taps == 2) return a + (b - a) * t;
    const int c = row[2][i] >> shift & 255, d = row[3][i] >> shift & 255;
    return CUBIC(a, b, c, d, t);
}

INLINE void affine_block(const Plane *in, uint32_t *target, int left, int count, int y,
                         const double *m, uint32_t fill, const int taps) {
    const int width = in->width, height = in->height;
    double across[BLOCK], down[BLOCK];
    int columns[BLOCK], rows[BLOCK];
    uint32_t inside[BLOCK], pixels[BLOCK], near[4][4][BLOCK];
    for (int i = 0; i < count; i++) {
        const double u = m[0] * (left + i + 0.5) + m[1] * (y + 0.5) + m[2];
        const double v = m[3] * (left + i + 0.5) + m[4] * (y + 0.5) + m[5];
        const bool within = (u >= 0.0) & (u < width) & (v >= 0.0) & (v < height);
        const double x_at = (within ? u : 0.5) - 0.5, y_at = (within ? v : 0.5) - 0.5;
        const double column = __builtin_floor(x_at), row = __builtin_floor(y_at);
        across[i] = x_at - column;
        down[i] = y_at - row;
        columns[i] = (int)column + 1 - taps / 2;
        rows[i] = (int)row + 1 - taps / 2;
        inside[i] = -(uint32_t)within;
        pixels[i] = fill & 0xFF000000u;
    }
    for (int i = 0; i < count; i++) {
        const int column = columns[i], row = rows[i];
        if (column >= 0 && column + taps <= width && row >= 0 && row + taps <= height) {
            for (int j = 0; j < taps; j++) {
                const uint32_t *source = (const uint32_t *)row_of(in, row + j) + column;
                for (int k = 0; k < taps; k++) near[j][k][i] = source[k];
            }
        } else {
            for (int j = 0; j < taps; j++) {
                const uint32_t *source = (const uint32_t *)row_of(in, clamp(row + j, 0, height - 1));
                for (int k = 0; k < taps; k++) near[j][k][i] = source[clamp(column + k, 0, width - 1)];
            }
        }
    }
    for (int shift = 0; shift < 24; shift += 8)
        for (int i = 0; i < count; i++) {
            const double a = along_row(near[0], i, shift, across[i], taps);
            const double b = along_row(near[1], i, shift, across[i], taps);
            double value = a + (b - a) * down[i];
            if (taps == 4) {
                const double c = along_row(near[2], i, shift, across[i], taps);
                const double d = along_row(near[3], i, shift, across[i], taps);
                value = CUBIC(a, b, c, d, down[i]);
            }
            pixels[i] |= (uint32_t)clamp((int)value, 0, 255) << shift;
        }
    for (int i = 0; i < count; i++) target[left + i] = (inside[i] & pixels[i]) | (~inside[i] & fill);
}

INLINE void affine_body(const Plane *in, const Plane *out, const double *matrix, int filter,
                        uint32_t fill) {
    for (int y = 0; y < out->height; y++)
        for (int x = 0; x < out->width; x += BLOCK) {
            uint32_t *target = (uint32_t *)row_of(out, y);
            const int count = min_int(BLOCK, out->width - x);
            if (filter == BICUBIC) affine_block(in, target, x, count, y, matrix, fill, 4);
            else affine_block(in, target, x, count, y, matrix, fill, 2);
        }
}
DISPATCH(affine, (const Plane *in, const Plane *out, const double *matrix, int filter, uint32_t fill),
         (in, out, matrix, filter, fill))
