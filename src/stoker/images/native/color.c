/* Image.convert and Image.blend, without branches so that compilers vectorise them.
 *
 * Where a value is a float and where a double decides the last bit. The long tests compare both
 * HSV conversions with Pillow's on all 2^24 colors.
 */
#include <string.h>

#include "kernels.h"

INLINE int channel(uint32_t pixel, int number) { return pixel >> 8 * number & 255; }

INLINE uint32_t recolor(uint32_t pixel, int first, int second, int third) {
    return (pixel & 0xFF000000u) | (uint32_t)(first | second << 8 | third << 16);
}

INLINE uint8_t luma(uint32_t rgb) {
    return (19595 * channel(rgb, 0) + 38470 * channel(rgb, 1) + 7471 * channel(rgb, 2) + 32768) >> 16;
}

INLINE uint32_t to_hsv(uint32_t rgb) {
    const int red = channel(rgb, 0), green = channel(rgb, 1), blue = channel(rgb, 2);
    const int value = max_int(red, max_int(green, blue));
    const int chroma = value - min_int(red, min_int(green, blue));
    /* A gray pixel comes out with hue and saturation zero. */
    const float divisor = (float)max_int(chroma, 1);
    const int is_red = -(red == value), is_green = ~is_red & -(green == value);
    const int is_blue = ~(is_red | is_green);
    const int before = (is_red & blue) | (is_green & red) | (is_blue & green);
    const int after = (is_red & green) | (is_green & blue) | (is_blue & red);
    const float ahead = (float)(value - before) / divisor, behind = (float)(value - after) / divisor;
    const float sixths = (float)((double)((is_green & 2) | (is_blue & 4)) + ahead - behind);
    const double turns = sixths * (1.0 / 6.0) + 1.0;
    const float hue = (float)(turns - (int)turns);
    const float saturation = (float)chroma / (float)max_int(value, 1);
    return recolor(rgb, (int)(hue * 255.0), (int)(saturation * 255.0), value);
}

INLINE uint32_t from_hsv(uint32_t hsv) {
    const int sixths = 6 * channel(hsv, 0), value = channel(hsv, 2);
    const int sector = (sixths * 257 + 257) >> 16; /* sixths / 255, from 0 to 6 */
    const float within = (float)(sixths - 255 * sector) / 255.0f;
    const float saturation = (float)channel(hsv, 1) / 255.0f;
    const int lowest = (int)((float)value * (1.0f - saturation) + 0.5f);
    const int falling = (int)(value * (1.0 - saturation * within) + 0.5);
    const int rising = (int)(value * (1.0 - saturation * (1.0 - within)) + 0.5);
    const int odd = -(sector & 1), middle = (odd & falling) | (~odd & rising);
    /* Red, green and blue in sectors 0 and 1. Each later pair of sectors rotates them by one. */
    const int a = (odd & middle) | (~odd & value), b = (odd & value) | (~odd & middle);
    const int once = -(sector >> 1 == 1), twice = -(sector >> 1 == 2), never = ~(once | twice);
    return recolor(hsv, (never & a) | (once & lowest) | (twice & b),
                   (never & b) | (once & a) | (twice & lowest),
                   (never & lowest) | (once & b) | (twice & a));
}

INLINE void convert_body(const Plane *in, const Plane *out, int conversion) {
    const int width = in->width;
    for (int y = 0; y < in->height; y++) {
        const uint8_t *gray_in = row_of(in, y);
        uint8_t *gray_out = row_of(out, y);
        const uint32_t *color_in = (const void *)gray_in;
        uint32_t *color_out = (void *)gray_out;
        if (conversion == RGB_TO_GRAY)
            for (int x = 0; x < width; x++) gray_out[x] = luma(color_in[x]);
        else if (conversion == GRAY_TO_RGB)
            for (int x = 0; x < width; x++) color_out[x] = gray_in[x] * 0x010101u | 0xFF000000u;
        else if (conversion == RGB_TO_HSV)
            for (int x = 0; x < width; x++) color_out[x] = to_hsv(color_in[x]);
        else
            for (int x = 0; x < width; x++) color_out[x] = from_hsv(color_in[x]);
    }
}
DISPATCH(convert, (const Plane *in, const Plane *out, int conversion), (in, out, conversion))

INLINE void blend_body(const Plane *from, const Plane *to, const Plane *out, float alpha) {
    const int bytes = out->width * out->depth;
    for (int y = 0; y < out->height; y++) {
        const uint8_t *start = row_of(from, y), *end = row_of(to, y);
        uint8_t *restrict target = row_of(out, y);
        for (int x = 0; x < bytes; x++)
            target[x] = clamp((int)((float)start[x] + alpha * (float)(end[x] - start[x])), 0, 255);
    }
}
DISPATCH(blend, (const Plane *from, const Plane *to, const Plane *out, float alpha),
         (from, to, out, alpha))
