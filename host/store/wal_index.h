// The start of the -shm file, through which all programs share the WAL. SQLite documents this
// layout and these locks as part of its file format: https://sqlite.org/walformat.html
#pragma once

#include <stdint.h>

typedef struct {
    uint32_t version, unused, changes;
    uint8_t ready, big_endian;
    uint16_t page_bytes; // 1 stands for 65,536
    uint32_t frames;     // that are committed
    uint32_t database_pages, frame_checksum[2];
    uint64_t salt; // changes whenever the WAL starts again from its beginning
    uint32_t checksum[2];
} wal_header;

typedef struct {
    wal_header header, header_copy;
    uint32_t copied; // how many frames are in the database too
    uint32_t read_marks[5];
    uint8_t locks[8];
    uint32_t copying; // what `copied` will be after the latest checkpoint
    uint32_t unused;
} wal_index;

_Static_assert(sizeof(wal_index) == 136, "the layout is SQLite's");

// Each is a byte of `locks`. Readers that need no frames share the first reader's lock, and a
// checkpoint takes it to copy. The others' locks are taken together to restart the WAL.
enum { WAL_WRITE_LOCK, WAL_CHECKPOINT_LOCK, WAL_RECOVERY_LOCK, WAL_FIRST_READ_LOCK };
#define WAL_READ_LOCKS 5

#define WAL_HEADER_BYTES 32

// What comes before each page in the WAL. Its numbers are big-endian.
typedef struct {
    uint32_t page;
    uint32_t commit; // nonzero in the last frame of a commit
    uint64_t salt;
    uint32_t checksum[2];
} wal_frame;

static inline int64_t wal_page_bytes(const wal_header *header) {
    return header->page_bytes == 1 ? 65536 : header->page_bytes;
}

static inline int64_t wal_frame_bytes(const wal_header *header) {
    return (int64_t)sizeof(wal_frame) + wal_page_bytes(header);
}

// Where the committed part of the WAL ends.
static inline int64_t wal_end(const wal_header *header) {
    return WAL_HEADER_BYTES + header->frames * wal_frame_bytes(header);
}
