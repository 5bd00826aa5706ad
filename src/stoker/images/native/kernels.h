/* Image kernels that give Pillow's and torch's bits. Only module.c knows about Python.
 *
 * They need GCC or Clang, and -ffp-contract=off: a fused multiply-add rounds differently.
 * Callers check that planes have the sizes that each comment asks for, and do not overlap.
 */
#ifndef STOKER_KERNELS_H
#define STOKER_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__FAST_MATH__) || __FLT_EVAL_METHOD__ != 0 || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernels need strict IEEE arithmetic and a little-endian machine."
#endif

#define MAX_SIDE 65535

/* Rows of adjacent pixels. A pixel is one gray byte, or three channels and a padding byte. */
typedef struct {
    uint8_t *data;
    ptrdiff_t stride;
    int width, height, depth;
} Plane;

#define INLINE static inline __attribute__((always_inline))

INLINE uint8_t *row_of(const Plane *plane, int y) { return plane->data + y * plane->stride; }
INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int clamp(int value, int low, int high) { return min_int(max_int(value, low), high); }

extern bool use_avx2;

/* DISPATCH defines `name` as `name_body`, compiled for the baseline processor and for AVX2. */
#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2,bmi2")))
#define DISPATCH(name, parameters, arguments)                        \
    AVX2 static void name##_avx2 parameters { name##_body arguments; } \
    void name parameters {                                           \
        if (use_avx2) name##_avx2 arguments;                         \
        else name##_body arguments;                                  \
    }
#else
#define DISPATCH(name, parameters, arguments) \
    void name parameters { name##_body arguments; }
#endif

/* resample.c. The numbers are those of PIL.Image.Resampling. */
enum { LANCZOS = 1, BILINEAR = 2, BICUBIC = 3, BOX = 4 };
typedef struct {
    int filter, in_size, out_size;
} Axis;
/* The input positions [*low, *high) that the output positions [start, stop) depend on. */
void resample_support(Axis axis, int start, int stop, int *low, int *high);
/* One pass. Along the axis `in` begins at `in_start` and covers the support of `out`, which begins
 * at `out_start`. Across it they have the same size. False: out of memory. */
bool resample(const Plane *in, const Plane *out, bool vertical, Axis axis, int in_start,
              int out_start);

/* color.c. All planes have the same width and height. */
enum { RGB_TO_GRAY, GRAY_TO_RGB, RGB_TO_HSV, HSV_TO_RGB };
void convert(const Plane *in, const Plane *out, int conversion);
void blend(const Plane *from, const Plane *to, const Plane *out, float alpha);

/* spatial.c. Both planes have depth 4. */
void convolve(const Plane *in, const Plane *out, const float *weights, float offset);
void affine(const Plane *in, const Plane *out, const double *matrix, int filter, uint32_t fill);

/* layout.c. Plain pointers are to dense arrays. */
void gather(const uint8_t *in, ptrdiff_t row_step, ptrdiff_t pixel_step, const Plane *out);
void add_padding(const uint8_t *in, ptrdiff_t row_step, const Plane *out);
void drop_padding(const Plane *in, uint8_t *out);
/* `table` has 256 floats for each channel. */
void look_up(const Plane *in, const float *table, float *out, bool interleaved);
void normalize(const float *in, float *out, size_t pixels, int channels, bool interleaved,
               const float *mean, const float *std);
void deinterleave(const float *in, float *out, size_t pixels);

/* jpeg.c */
typedef struct {
    int width, height, channels;
    size_t length; /* up to and including the end marker */
} JpegInfo;
/* Finds libjpeg-turbo among the dependencies of a library that is already loaded.
 * `replaces_entropy`: its version is one whose entropy decoder huffman.c can stand in for. */
bool jpeg_bind(const char *library, bool replaces_entropy);
/* NULL if a decode of this file cannot fail, and otherwise what kind of file it is. */
const char *jpeg_inspect(const uint8_t *data, size_t size, JpegInfo *info);
typedef struct {
    int left, top;  /* in reduced pixels. `left` is a multiple of 16 */
    int reduction;  /* 1, 2, 4 or 8 */
    int checks_end; /* whether data that is left after the last row counts as damage */
} JpegRegion;
/* False: the region is not in the image, or the file is damaged. */
bool jpeg_decode(const uint8_t *data, size_t size, const Plane *out, JpegRegion region);

#endif
