// How one process tells another library or process where some device memory lies. It is the
// content of an IPC handle and of the file that stands for a dma-buf.
#pragma once

#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

namespace musa_emu {

struct ExportedRange {
    static constexpr uint64_t MAGIC = 0x31756d656173756d;  // "musaemu1"
    uint64_t magic;
    int32_t process, descriptor;
    uint64_t inode, offset, bytes;
    int32_t card;

    // Returns a new descriptor of the exporter's memory file, or -1 if the exporter is gone.
    int open_file() const {
        char path[64];
        snprintf(path, sizeof path, "/proc/%d/fd/%d", process, descriptor);
        struct stat status;
        if (magic != MAGIC || stat(path, &status) != 0 || status.st_ino != inode) return -1;
        return open(path, O_RDWR | O_CLOEXEC);
    }
};

enum class PeerMemory { not_device_memory, refused, exported };

}  // namespace musa_emu

// What the mt_peermem module does for the verbs stack.
extern "C" __attribute__((visibility("default"))) musa_emu::PeerMemory musaEmuPeerMemory(
    uintptr_t address, size_t bytes, musa_emu::ExportedRange *range);
