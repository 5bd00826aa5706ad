#include "huffman.h"

#include <stdlib.h>
#include <string.h>

#define LOOKUP_BITS 11
#define END_OF_BLOCK 128
/* The reader's position is checked after each MCU, which can run this far past the data. */
#define MAX_OVERRUN (MAX_BLOCKS * 64 * 4 + 16)

/* A code and the value's bits after it are taken in one step. */
typedef struct {
    uint8_t bits;    /* of both. Zero in the lookup table: the code is longer */
    uint8_t advance; /* how far on in the block the coefficient lies */
    uint16_t mask;   /* of the value */
} Entry;

typedef struct {
    Entry lookup[1 << LOOKUP_BITS];
    uint32_t limit[17]; /* for each length, one more than its highest code */
    int offset[17];     /* from a code to its place in `entries` */
    Entry entries[256];
} Table;

/* The next bits stand at the top of `window`, and `count` of them are certain. */
typedef struct {
    uint64_t window;
    const uint8_t *next;
    unsigned count;
} Reader;

struct Scan {
    ScanHeader header;
    Table tables[6];
    const Table *dc[3], *ac[3];
    Reader reader;
    uint32_t last_dc[3];
    int until_restart;
    size_t size;
    uint8_t bytes[]; /* the current restart interval, without the zeros that follow each 0xFF */
};

static bool build_table(Table *table, const uint8_t *source, bool is_dc) {
    uint32_t code = 0;
    int count = 0;
    for (int length = 1; length <= 16; length++, code <<= 1) {
        table->offset[length] = count - (int)code;
        for (int i = 0; i < source[length - 1]; i++, code++, count++) {
            if (count == 256 || code >> length) return false;
            const int symbol = source[16 + count], size = symbol & 15, zeros = symbol >> 4;
            if (is_dc && zeros) return false;
            const int advance = size || zeros == 15 ? zeros + 1 : END_OF_BLOCK;
            const Entry entry = table->entries[count] = (Entry){length + size, advance, (1 << size) - 1};
            if (length > LOOKUP_BITS) continue;
            const int spare = LOOKUP_BITS - length;
            for (int low = 0; low < 1 << spare; low++) table->lookup[(code << spare) + low] = entry;
        }
        table->limit[length] = code;
    }
    return true;
}

INLINE void refill(Reader *reader) {
    uint64_t word;
    memcpy(&word, reader->next, sizeof word);
    reader->window |= __builtin_bswap64(word) >> reader->count;
    reader->next += (63 - reader->count) >> 3;
    reader->count |= 56;
}

static void start_interval(Scan *scan) {
    const uint8_t *at = scan->header.data, *end = scan->header.end;
    scan->size = 0;
    for (bool stuffed = true; stuffed && end - at >= 2;) {
        const uint8_t *marker = memchr(at, 0xFF, end - at - 1);
        if (!marker) break;
        stuffed = marker[1] == 0;
        memcpy(scan->bytes + scan->size, at, marker - at + stuffed);
        scan->size += marker - at + stuffed;
        at = marker + 2;
    }
    scan->header.data = at;
    scan->reader = (Reader){0, scan->bytes, 0};
    refill(&scan->reader);
    memset(scan->last_dc, 0, sizeof scan->last_dc);
    scan->until_restart = scan->header.restart_interval;
}

Scan *open_scan(const ScanHeader *header) {
    const size_t size = header->end - header->data;
    Scan *scan = calloc(1, sizeof(Scan) + size + MAX_OVERRUN);
    if (!scan) return NULL;
    scan->header = *header;
    for (int c = 0; c < header->channels; c++) {
        const bool as_before = c && header->dc_tables[c] == header->dc_tables[c - 1] &&
                               header->ac_tables[c] == header->ac_tables[c - 1];
        Table *pair = scan->tables + 2 * c;
        scan->dc[c] = as_before ? scan->dc[c - 1] : pair;
        scan->ac[c] = as_before ? scan->ac[c - 1] : pair + 1;
        if (!as_before && !(build_table(pair, header->dc_tables[c], true) &&
                            build_table(pair + 1, header->ac_tables[c], false))) {
            free(scan);
            return NULL;
        }
    }
    start_interval(scan);
    return scan;
}

static const Entry *find_long_code(const Table *table, uint64_t window) {
    for (int length = LOOKUP_BITS + 1; length <= 16; length++) {
        const uint32_t code = window >> (64 - length);
        if (code < table->limit[length]) return &table->entries[(int)code + table->offset[length]];
    }
    return NULL;
}

/* A step takes at most 31 bits and leaves 25, so the lookup need not wait for the refill. */
INLINE const Entry *read_symbol(Reader *reader, const Table *table, int *value) {
    const Entry *entry = &table->lookup[reader->window >> (64 - LOOKUP_BITS)];
    refill(reader);
    if (__builtin_expect(!entry->bits, 0) && !(entry = find_long_code(table, reader->window)))
        return NULL;
    const unsigned bits = entry->bits;
    const int mask = entry->mask, raw = (int)(reader->window >> (-bits & 63)) & mask;
    reader->window <<= bits;
    reader->count -= bits;
    /* The lower half of the values are the negative ones. */
    *value = raw - (mask & (2 * raw - mask) >> 31);
    return entry;
}

/* Where each coefficient of the zigzag sequence lies in a block. */
static const uint8_t PLACES[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

INLINE size_t bits_taken(const Scan *scan) {
    return 8 * (size_t)(scan->reader.next - scan->bytes) - scan->reader.count;
}

INLINE bool read_blocks(Scan *scan, int16_t **blocks, const bool keeps) {
    const int luma_blocks = scan->header.luma_blocks;
    Reader reader = scan->reader;
    for (int number = 0; number < luma_blocks + scan->header.channels - 1; number++) {
        const int channel = max_int(number - luma_blocks + 1, 0);
        const Table *ac = scan->ac[channel];
        int16_t *block = keeps ? blocks[number] : NULL;
        int value;
        if (!read_symbol(&reader, scan->dc[channel], &value)) return false;
        scan->last_dc[channel] += value;
        if (keeps) block[0] = (int16_t)scan->last_dc[channel];
        size_t place = 0;
        for (;;) {
            const Entry *entry = read_symbol(&reader, ac, &value);
            if (!entry) return false;
            if ((place += entry->advance) >= 63) break;
            if (keeps) block[PLACES[place]] = (int16_t)value;
        }
        if (place > 63 && place < END_OF_BLOCK) return false;
        if (keeps) block[63] = (int16_t)value; /* zero after an end of block */
    }
    scan->reader = reader;
    return bits_taken(scan) <= 8 * scan->size;
}

INLINE void read_either_body(Scan *scan, int16_t **blocks, bool *sound) {
    *sound = blocks ? read_blocks(scan, blocks, true) : read_blocks(scan, NULL, false);
}
DISPATCH(read_either, (Scan *scan, int16_t **blocks, bool *sound), (scan, blocks, sound))

bool is_at_end(const Scan *scan) { return bits_taken(scan) + 8 > 8 * scan->size; }

bool read_mcu(Scan *scan, int16_t **blocks) {
    if (scan->header.restart_interval) {
        if (scan->until_restart == 0) {
            if (!is_at_end(scan)) return false;
            start_interval(scan);
        }
        scan->until_restart--;
    }
    bool sound;
    read_either(scan, blocks, &sound);
    return sound;
}
