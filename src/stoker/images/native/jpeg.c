/* Decodes a region of a JPEG file with the very libjpeg-turbo that Pillow has loaded.
 *
 * Wheels ship no headers, so the leading fields of libjpeg's structures are declared here. They
 * are the same in versions 6b, 7 and 8 of its interface, and the self-test checks the outcome.
 */
#include <dlfcn.h>
#include <setjmp.h>
#include <string.h>

#include "kernels.h"

enum { GRAYSCALE = 1, RGBX = 7, HEADER_OK = 1 };
enum { SOF0 = 0xC0, SOF1, SOF2, DHT = 0xC4, RST0 = 0xD0, EOI = 0xD9, SOS, DQT, DRI = 0xDD };
enum { APP0 = 0xE0, APP15 = 0xEF, COM = 0xFE };

typedef struct Decoder Decoder;

typedef struct {
    void (*on_error)(Decoder *);
    void (*on_message)(Decoder *, int level);
    void *other_methods[3];
    int code, parameters[20];
    void *rest[32];
} Errors;

struct Decoder {
    Errors *errors;
    void *memory, *progress;
    jmp_buf *escape; /* the field that libjpeg leaves to its caller */
    int is_decoder, state;
    void *source;
    unsigned width, height;
    int channels, file_colors, output_colors;
    void *rest[256];
};

static struct {
    Errors *(*std_error)(Errors *);
    void (*CreateDecompress)(Decoder *, int version, size_t size);
    void (*mem_src)(Decoder *, const uint8_t *, unsigned long);
    int (*read_header)(Decoder *, int require_image);
    int (*has_multiple_scans)(Decoder *);
    int (*start_decompress)(Decoder *);
    void (*crop_scanline)(Decoder *, unsigned *left, unsigned *width);
    unsigned (*skip_scanlines)(Decoder *, unsigned count);
    unsigned (*read_scanlines)(Decoder *, uint8_t **rows, unsigned count);
    void (*destroy_decompress)(Decoder *);
    int version;
    size_t size;
    bool bound;
} libjpeg;

static void on_error(Decoder *decoder) { longjmp(*decoder->escape, 1); }

/* A negative level is a warning of damage. What Pillow makes of such a file is left to Pillow. */
static void on_message(Decoder *decoder, int level) {
    if (level < 0) on_error(decoder);
}

/* Runs `task` on a new decoder. False if libjpeg raised an error or a warning. */
static bool with_decoder(bool (*task)(Decoder *, const void *), const void *argument,
                         Errors *errors) {
    Decoder decoder = {0};
    jmp_buf escape;
    volatile bool done = false;
    decoder.errors = libjpeg.std_error(errors);
    errors->on_error = on_error;
    errors->on_message = on_message;
    decoder.escape = &escape;
    if (!setjmp(escape)) {
        libjpeg.CreateDecompress(&decoder, libjpeg.version, libjpeg.size);
        done = !task || task(&decoder, argument);
    }
    libjpeg.destroy_decompress(&decoder);
    return done;
}

bool jpeg_bind(const char *library) {
    if (libjpeg.bound) return true;
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
#define FIND(name) (*(void **)&libjpeg.name = dlsym(handle, "jpeg_" #name))
    if (!(handle && FIND(std_error) && FIND(CreateDecompress) && FIND(mem_src) &&
          FIND(read_header) && FIND(has_multiple_scans) && FIND(start_decompress) &&
          FIND(crop_scanline) && FIND(skip_scanlines) && FIND(read_scanlines) &&
          FIND(destroy_decompress)))
        return false;
    /* Given a wrong version, and then a wrong size, its error names the right one. */
    Errors errors;
    libjpeg.version = libjpeg.size = 0;
    if (with_decoder(NULL, NULL, &errors)) return false;
    libjpeg.version = errors.parameters[0];
    if (with_decoder(NULL, NULL, &errors)) return false;
    libjpeg.size = errors.parameters[0];
    return libjpeg.bound = libjpeg.version >= 62 && libjpeg.version <= 80 &&
                           libjpeg.size <= sizeof(Decoder) && with_decoder(NULL, NULL, &errors);
}

typedef struct {
    const uint8_t *data;
    size_t size;
    int channels;
    const Plane *out; /* NULL: only set the decode up, which checks the file's tables */
    unsigned left, top;
} Request;

static bool decode(Decoder *decoder, const void *argument) {
    const Request *request = argument;
    const Plane *out = request->out;
    libjpeg.mem_src(decoder, request->data, request->size);
    if (libjpeg.read_header(decoder, true) != HEADER_OK || libjpeg.has_multiple_scans(decoder) ||
        decoder->channels != request->channels)
        return false;
    decoder->output_colors = request->channels == 1 ? GRAYSCALE : RGBX;
    if (!libjpeg.start_decompress(decoder)) return false;
    if (!out) return true;

    unsigned left = request->left, width = out->width;
    const unsigned height = out->height, top = request->top;
    if (left + width > decoder->width || top + height > decoder->height) return false;
    libjpeg.crop_scanline(decoder, &left, &width);
    if (left != request->left || width != (unsigned)out->width) return false;
    /* Only one skip, and from the first row: skips from inside a row group have had bugs. */
    if (top && libjpeg.skip_scanlines(decoder, top) != top) return false;
    for (unsigned y = 0, count; y < height; y += count) {
        uint8_t *rows[16];
        const int wanted = min_int(16, height - y);
        for (int i = 0; i < wanted; i++) rows[i] = row_of(out, y + i);
        if (!(count = libjpeg.read_scanlines(decoder, rows, wanted))) return false;
    }
    return true;
}

bool jpeg_decode(const uint8_t *data, size_t size, const Plane *out, int left, int top) {
    const Request request = {data, size, out->depth == 1 ? 1 : 3, out, left, top};
    Errors errors;
    return libjpeg.bound && with_decoder(decode, &request, &errors);
}

INLINE int big_endian(const uint8_t *bytes) { return bytes[0] << 8 | bytes[1]; }

/* Gray, 4:4:4, 4:2:2, 4:4:0 and 4:2:0: those whose regions the tests compare with whole decodes. */
static bool read_frame(const uint8_t *frame, size_t length, JpegInfo *info) {
    if (length < 9 || frame[0] != 8 || length != 6 + 3u * frame[5]) return false;
    info->height = big_endian(frame + 1);
    info->width = big_endian(frame + 3);
    info->channels = frame[5];
    const int luma = frame[7];
    if (luma != 0x11 && luma != 0x21 && luma != 0x12 && luma != 0x22) return false;
    return info->channels == 1 || (info->channels == 3 && frame[10] == 0x11 && frame[13] == 0x11);
}

/* Once its tables are accepted, a sequential Huffman scan can only fail at a marker or at the end
 * of the file. So a scan with nothing but stuffed bytes and restarts before its end is safe. */
static bool find_end(const uint8_t *data, size_t size, size_t at, JpegInfo *info) {
    for (int restarts = 0; at + 1 < size; at += 2) {
        const uint8_t *marker = memchr(data + at, 0xFF, size - at - 1);
        if (!marker) break;
        at = marker - data;
        info->length = at + 2;
        if (marker[1] == EOI) return true;
        if (marker[1] != 0 && marker[1] != RST0 + restarts++ % 8) break;
    }
    return false;
}

const char *jpeg_inspect(const uint8_t *data, size_t size, JpegInfo *info) {
    const char *const unusual = "a damaged or unusual JPEG";
    size_t at = 2;
    info->channels = 0;
    for (int marker = 0; marker != SOS;) {
        if (at + 4 > size || data[at] != 0xFF) return unusual;
        marker = data[at + 1];
        const size_t length = big_endian(data + at + 2);
        if (length < 2 || at + 2 + length > size) return unusual;
        if (marker == SOF2) return "a progressive JPEG";
        if (marker == SOF0 || marker == SOF1) {
            if (!read_frame(data + at + 4, length - 2, info)) return "a JPEG with unusual channels";
        } else if (marker != DHT && marker != DQT && marker != DRI && marker != SOS &&
                   marker != COM && (marker < APP0 || marker > APP15)) {
            return unusual;
        }
        at += 2 + length;
    }
    if (!libjpeg.bound || !info->channels || !find_end(data, size, at, info)) return unusual;
    const Request request = {data, info->length, info->channels, NULL, 0, 0};
    Errors errors;
    return with_decoder(decode, &request, &errors) ? NULL : unusual;
}
