/* Prints a digest of each kernel's output on seeded input, to compare between processors.
 *
 *     digest SCAN_FILE...   each holds a 4:2:0 scan's tables and data, as native_checks.py writes it
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "huffman.h"

static uint64_t state = 1, digest;

static int draw(int count) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % count;
}

static void absorb(const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) digest = (digest ^ ((const uint8_t *)data)[i]) * 1099511628211u;
}

static Plane noise(int width, int height, int depth) {
    const Plane plane = {malloc(width * height * depth), width * depth, width, height, depth};
    for (int i = 0; i < width * height * depth; i++) plane.data[i] = draw(256);
    return plane;
}

static void report(const char *name, Plane plane) {
    absorb(plane.data, plane.stride * plane.height);
    printf("%s %016llx\n", name, (unsigned long long)digest);
    free(plane.data);
}

static void run_pixel_kernels(void) {
    const int width = 1 + draw(150), height = 1 + draw(150), other = 1 + draw(150);
    const int depth = draw(4) ? 4 : 1, filter = 1 + draw(4);
    const Plane in = noise(width, height, depth), color = noise(width, height, 4);
    Plane out = noise(other, height, depth);
    resample(&in, &out, false, (Axis){filter, width, other}, 0, 0);
    report("horizontal", out);
    out = noise(width, other, depth);
    resample(&in, &out, true, (Axis){filter, height, other}, 0, 0);
    report("vertical", out);
    const int conversion = depth == 1 ? GRAY_TO_RGB : (int[]){RGB_TO_GRAY, RGB_TO_HSV, HSV_TO_RGB}[draw(3)];
    out = noise(width, height, conversion == RGB_TO_GRAY ? 1 : 4);
    convert(&in, &out, conversion);
    report("convert", out);
    const Plane second = noise(width, height, 4);
    out = noise(width, height, 4);
    blend(&color, &second, &out, draw(300) / 100.0f - 1);
    report("blend", out);
    float weights[9], table[768];
    for (int i = 0; i < 9; i++) weights[i] = draw(9) / 37.0f;
    out = noise(width, height, 4);
    convolve(&color, &out, weights, 0);
    report("convolve", out);
    double matrix[6];
    for (int i = 0; i < 6; i++) matrix[i] = draw(130) / 101.0 - 0.3;
    out = noise(other, height, 4);
    affine(&color, &out, matrix, BILINEAR + draw(2), 5);
    report("affine", out);
    out = noise(height, width, depth);
    gather(in.data, depth, in.stride, &out);
    report("gather", out);
    const Plane packed = noise(3 * width, height, 1);
    drop_padding(&color, packed.data);
    out = noise(width, height, 4);
    add_padding(packed.data, 3 * width, &out);
    report("padding", out);
    for (int i = 0; i < 768; i++) table[i] = draw(256) / 255.0f;
    const Plane floats = noise(3 * width, height, 4);
    const bool interleaved = draw(2);
    look_up(&color, table, (float *)floats.data, interleaved);
    out = noise(3 * width, height, 4);
    normalize((float *)floats.data, (float *)out.data, width * height, 3, interleaved,
              (float[]){0.485f, 0.456f, 0.406f}, (float[]){0.229f, 0.224f, 0.225f});
    deinterleave((float *)out.data, (float *)floats.data, width * height);
    report("tensor", floats);
    const Plane used[] = {in, color, second, packed, out};
    for (int i = 0; i < 5; i++) free(used[i].data);
}

static void run_huffman(const char *path) {
    static uint8_t file[1 << 20];
    FILE *stream = fopen(path, "rb");
    if (!stream) exit(1);
    const size_t size = fread(file, 1, sizeof file, stream), table = 16 + 256;
    fclose(stream);
    const uint8_t *chroma = file + 2 * table;
    const ScanHeader header = {file + 4 * table, file + size, {file, chroma, chroma},
                               {file + table, chroma + table, chroma + table}, 3, 4, 0};
    Scan *scan = open_scan(&header);
    int16_t values[MAX_BLOCKS][64], *blocks[MAX_BLOCKS];
    for (int i = 0; i < MAX_BLOCKS; i++) blocks[i] = values[i];
    int count = 0;
    for (; memset(values, 0, sizeof values), read_mcu(scan, count % 3 ? blocks : NULL); count++)
        absorb(values, sizeof values);
    printf("huffman %d %016llx\n", count, (unsigned long long)digest);
    free(scan);
}

int main(int count, char **paths) {
#ifdef __x86_64__
    use_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
#endif
    for (int i = 0; i < 400; i++) run_pixel_kernels();
    for (int i = 1; i < count; i++) run_huffman(paths[i]);
    return 0;
}
