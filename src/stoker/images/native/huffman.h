/* The entropy decoding of a sequential JPEG scan, which is two thirds of a decode's time.
 *
 * It yields a file's coefficients, and those of a sound file are not open to interpretation. It
 * gives up on any other file. All arithmetic on the coefficients stays libjpeg's.
 */
#ifndef STOKER_HUFFMAN_H
#define STOKER_HUFFMAN_H

#include "kernels.h"

#define MAX_BLOCKS 6 /* in an MCU, the unit that a scan is made of */

/* What the file's header says. A table is 16 counts of codes by length, and then their symbols. */
typedef struct {
    const uint8_t *data, *end; /* of the entropy-coded bytes, with the end marker */
    const uint8_t *dc_tables[3], *ac_tables[3];
    int channels, luma_blocks, restart_interval;
} ScanHeader;

typedef struct Scan Scan;

/* NULL: a table is invalid, or memory has run out. The result is released with free(). */
Scan *open_scan(const ScanHeader *header);
/* Reads one MCU into zeroed blocks, or past it if `blocks` is NULL. False: the data is damaged. */
bool read_mcu(Scan *scan, int16_t **blocks);
/* Whether no whole byte of the current restart interval is unread. */
bool is_at_end(const Scan *scan);

#endif
