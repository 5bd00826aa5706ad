/* Decodes a region of a JPEG file with the very libjpeg-turbo that Pillow has loaded.
 *
 * Wheels ship no headers, so the leading fields of libjpeg's structures are declared here. They
 * are the same in versions 6b, 7 and 8 of its interface, and the self-test checks the outcome.
 */
#include <dlfcn.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "huffman.h"

enum { GRAYSCALE = 1, RGBX = 7, HEADER_OK = 1 };
enum { SOF0 = 0xC0, SOF1, SOF2, DHT = 0xC4, RST0 = 0xD0, EOI = 0xD9, SOS, DQT, DRI = 0xDD };
enum { APP0 = 0xE0, APP15 = 0xEF, COM = 0xFE };

typedef struct Decoder Decoder;

typedef struct {
    jmp_buf escape;
    Scan *scan;
    int column, columns, first_column, last_column; /* of MCUs */
} Context;

/* libjpeg's entropy decoder. Its pointer is the fifth from the end of a Decoder. */
typedef struct {
    void *start_pass;
    int (*read_mcu)(Decoder *, int16_t **blocks);
} Entropy;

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
    Context *context; /* the field that libjpeg leaves to its caller */
    int is_decoder, state;
    void *source;
    unsigned width, height;
    int channels, file_colors, output_colors;
    unsigned scale_numerator, scale_denominator;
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
    bool bound, replaces_entropy;
} libjpeg;

static void on_error(Decoder *decoder) { longjmp(decoder->context->escape, 1); }

/* A negative level is a warning of damage. What Pillow makes of such a file is left to Pillow. */
static void on_message(Decoder *decoder, int level) {
    if (level < 0) on_error(decoder);
}

/* Runs `task` on a new decoder. False if libjpeg raised an error or a warning. */
static bool with_decoder(bool (*task)(Decoder *, const void *), const void *argument,
                         Errors *errors) {
    Decoder decoder = {0};
    Context context = {0};
    volatile bool done = false;
    decoder.errors = libjpeg.std_error(errors);
    errors->on_error = on_error;
    errors->on_message = on_message;
    decoder.context = &context;
    if (!setjmp(context.escape)) {
        libjpeg.CreateDecompress(&decoder, libjpeg.version, libjpeg.size);
        done = !task || task(&decoder, argument);
    }
    libjpeg.destroy_decompress(&decoder);
    free(context.scan);
    return done;
}

bool jpeg_bind(const char *library, bool replaces_entropy) {
    libjpeg.replaces_entropy = replaces_entropy;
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

static const char UNUSUAL[] = "a damaged or unusual JPEG";

typedef struct {
    JpegInfo info;
    ScanHeader scan;
    int mcu_width;
    bool has_tables; /* Motion JPEG frames leave theirs out, and libjpeg supplies them */
} Header;

INLINE int big_endian(const uint8_t *bytes) { return bytes[0] << 8 | bytes[1]; }

/* Gray, 4:4:4, 4:2:2, 4:4:0 and 4:2:0: those whose regions the tests compare with whole decodes. */
static bool read_frame(const uint8_t *frame, size_t length, Header *header) {
    if (length < 9 || frame[0] != 8 || length != 6 + 3u * frame[5]) return false;
    const int channels = frame[5], luma = frame[7];
    if (luma != 0x11 && luma != 0x21 && luma != 0x12 && luma != 0x22) return false;
    header->info = (JpegInfo){big_endian(frame + 3), big_endian(frame + 1), channels, 0};
    header->scan.channels = channels;
    header->scan.luma_blocks = channels == 1 ? 1 : (luma >> 4) * (luma & 15);
    header->mcu_width = channels == 1 ? 8 : 8 * (luma >> 4);
    return channels == 1 || (channels == 3 && frame[10] == 0x11 && frame[13] == 0x11);
}

static bool read_tables(const uint8_t *at, size_t length, const uint8_t *tables[2][4]) {
    while (length > 0) {
        if (length < 17 || (at[0] & ~0x13)) return false;
        size_t size = 17;
        for (int i = 1; i <= 16; i++) size += at[i];
        if (size > length) return false;
        tables[at[0] >> 4][at[0] & 3] = at + 1;
        at += size;
        length -= size;
    }
    return true;
}

/* One scan must hold all of the frame's channels, in the frame's order. */
static bool read_scan(const uint8_t *at, size_t length, const uint8_t *frame,
                      const uint8_t *tables[2][4], Header *header) {
    const int channels = header->info.channels;
    if (!frame || length != 4 + 2u * channels || at[0] != channels) return false;
    if (channels == 3 && (at[1] == at[3] || at[1] == at[5] || at[3] == at[5])) return false;
    header->has_tables = true;
    for (int c = 0; c < channels; c++) {
        const int choice = at[2 + 2 * c];
        if (at[1 + 2 * c] != frame[6 + 3 * c] || (choice & ~0x33)) return false;
        header->has_tables &= (header->scan.dc_tables[c] = tables[0][choice >> 4]) != NULL;
        header->has_tables &= (header->scan.ac_tables[c] = tables[1][choice & 3]) != NULL;
    }
    return true;
}

/* NULL, or what kind of file this is. */
static const char *read_header(const uint8_t *data, size_t size, Header *header) {
    const uint8_t *frame = NULL, *tables[2][4] = {{0}};
    *header = (Header){0};
    for (size_t at = 2; at + 4 <= size && data[at] == 0xFF;) {
        const int marker = data[at + 1], declared = big_endian(data + at + 2);
        if (declared < 2 || at + 2 + declared > size) break;
        const uint8_t *body = data + at + 4;
        const size_t length = declared - 2;
        at += 2 + declared;
        if (marker == SOF2) return "a progressive JPEG";
        if (marker == SOF0 || marker == SOF1) {
            if (frame) break;
            if (!read_frame(frame = body, length, header)) return "a JPEG with unusual channels";
        } else if (marker == DHT) {
            if (!read_tables(body, length, tables)) break;
        } else if (marker == DRI && length == 2) {
            header->scan.restart_interval = big_endian(body);
        } else if (marker == SOS) {
            header->scan.data = data + at;
            header->scan.end = data + size;
            return read_scan(body, length, frame, tables, header) ? NULL : UNUSUAL;
        } else if (marker != DQT && marker != COM && (marker < APP0 || marker > APP15)) {
            break;
        }
    }
    return UNUSUAL;
}

typedef struct {
    const uint8_t *data;
    size_t size;
    Header header;
    const Plane *out; /* NULL: only set the decode up, which checks the file's tables */
    JpegRegion region;
} Request;

/* libjpeg asks for every MCU of a row, though it uses only those of the region. */
static int supply_mcu(Decoder *decoder, int16_t **blocks) {
    Context *context = decoder->context;
    const bool is_used = context->column >= context->first_column &&
                         context->column <= context->last_column;
    if (!read_mcu(context->scan, is_used ? blocks : NULL)) on_error(decoder);
    if (++context->column == context->columns) context->column = 0;
    return true;
}

static bool replace_entropy_decoder(Decoder *decoder, const Request *request) {
    Context *context = decoder->context;
    const int mcu_width = request->header.mcu_width;
    context->columns = (decoder->width + mcu_width - 1) / mcu_width;
    const JpegRegion region = request->region;
    context->first_column = region.left * region.reduction / mcu_width;
    context->last_column = (region.left + request->out->width - 1) * region.reduction / mcu_width;
    if (!(context->scan = open_scan(&request->header.scan))) return false;
    Entropy *entropy;
    memcpy(&entropy, (char *)decoder + libjpeg.size - 5 * sizeof(void *), sizeof entropy);
    entropy->read_mcu = supply_mcu;
    return true;
}

static bool decode(Decoder *decoder, const void *argument) {
    const Request *request = argument;
    const JpegInfo info = request->header.info;
    const Plane *out = request->out;
    libjpeg.mem_src(decoder, request->data, request->size);
    if (libjpeg.read_header(decoder, true) != HEADER_OK || libjpeg.has_multiple_scans(decoder) ||
        decoder->channels != info.channels || (int)decoder->width != info.width ||
        (int)decoder->height != info.height)
        return false;
    decoder->output_colors = info.channels == 1 ? GRAYSCALE : RGBX;
    const JpegRegion region = request->region;
    decoder->scale_numerator = 1;
    decoder->scale_denominator = region.reduction;
    if (!libjpeg.start_decompress(decoder)) return false;
    if (!out) return true;

    unsigned left = region.left, width = out->width;
    const unsigned height = out->height, top = region.top;
    const unsigned rows_in_all = (info.height + region.reduction - 1) / region.reduction;
    if (left + width > (decoder->width + region.reduction - 1) / region.reduction ||
        top + height > rows_in_all ||
        out->depth != (info.channels == 1 ? 1 : 4))
        return false;
    libjpeg.crop_scanline(decoder, &left, &width);
    if (left != (unsigned)region.left || width != (unsigned)out->width) return false;
    if (libjpeg.replaces_entropy && request->header.has_tables &&
        !replace_entropy_decoder(decoder, request))
        return false;
    /* Only one skip, and from the first row: skips from inside a row group have had bugs. */
    if (top && libjpeg.skip_scanlines(decoder, top) != top) return false;
    for (unsigned y = 0, count; y < height; y += count) {
        uint8_t *rows[16];
        const int wanted = min_int(16, height - y);
        for (int i = 0; i < wanted; i++) rows[i] = row_of(out, y + i);
        if (!(count = libjpeg.read_scanlines(decoder, rows, wanted))) return false;
    }
    if (!region.checks_end || top + height < rows_in_all) return true;
    return decoder->context->scan && is_at_end(decoder->context->scan);
}

bool jpeg_decode(const uint8_t *data, size_t size, const Plane *out, JpegRegion region) {
    Request request = {.data = data, .size = size, .out = out, .region = region};
    Errors errors;
    return libjpeg.bound && !read_header(data, size, &request.header) &&
           with_decoder(decode, &request, &errors);
}

/* Once its tables are accepted, a sequential Huffman scan can only fail at a marker or at the end
 * of the file. So a scan with nothing but stuffed bytes and restarts before its end is safe. */
static const uint8_t *find_end(const uint8_t *at, const uint8_t *end) {
    for (unsigned restarts = 0; end - at >= 2 && (at = memchr(at, 0xFF, end - at - 1)); at += 2) {
        if (at[1] == EOI) return at + 2;
        if (at[1] != 0 && at[1] != RST0 + restarts++ % 8) break;
    }
    return NULL;
}

const char *jpeg_inspect(const uint8_t *data, size_t size, JpegInfo *info) {
    Request request = {.data = data, .size = size, .region.reduction = 1};
    const char *refusal = read_header(data, size, &request.header);
    if (refusal) return refusal;
    const uint8_t *end = find_end(request.header.scan.data, data + size);
    Errors errors;
    if (!libjpeg.bound || !end || !with_decoder(decode, &request, &errors)) return UNUSUAL;
    *info = request.header.info;
    info->length = end - data;
    return NULL;
}
