// Allocations and copies.
#include "runtime.hpp"

using namespace musart;

namespace {

MUdeviceptr address(const void *pointer) { return reinterpret_cast<MUdeviceptr>(pointer); }

void copy_now(void *to, const void *from, size_t bytes, musaMemcpyKind kind) {
    switch (kind) {
    case musaMemcpyHostToDevice: return check(muMemcpyHtoD(address(to), from, bytes));
    case musaMemcpyDeviceToHost: return check(muMemcpyDtoH(to, address(from), bytes));
    case musaMemcpyDeviceToDevice: return check(muMemcpyDtoD(address(to), address(from), bytes));
    case musaMemcpyHostToHost:
    case musaMemcpyDefault: return check(muMemcpy(address(to), address(from), bytes));
    default: throw musaErrorInvalidMemcpyDirection;
    }
}

void copy_later(void *to, const void *from, size_t bytes, musaMemcpyKind kind, MUstream stream) {
    switch (kind) {
    case musaMemcpyHostToDevice: return check(muMemcpyHtoDAsync(address(to), from, bytes, stream));
    case musaMemcpyDeviceToHost: return check(muMemcpyDtoHAsync(to, address(from), bytes, stream));
    case musaMemcpyDeviceToDevice:
        return check(muMemcpyDtoDAsync(address(to), address(from), bytes, stream));
    case musaMemcpyHostToHost:
    case musaMemcpyDefault: return check(muMemcpyAsync(address(to), address(from), bytes, stream));
    default: throw musaErrorInvalidMemcpyDirection;
    }
}

template <class CopyRow>
musaError_t copy_rows(void *target, size_t target_pitch, const void *source, size_t source_pitch,
                      size_t width, size_t height, CopyRow copy_row) {
    return call_in_context([&] {
        require(width <= target_pitch && width <= source_pitch, musaErrorInvalidPitchValue);
        for (size_t row = 0; row < height; ++row)
            copy_row(static_cast<char *>(target) + row * target_pitch,
                     static_cast<const char *>(source) + row * source_pitch);
    });
}

char *slice_start(const musaPitchedPtr &base, musaPos at, size_t slice) {
    return static_cast<char *>(base.ptr) + ((at.z + slice) * base.ysize + at.y) * base.pitch + at.x;
}

// `copy_slice` is musaMemcpy2D or its asynchronous form, which also takes a stream.
template <class CopySlice, class... Stream>
musaError_t copy_slices(const musaMemcpy3DParms *copy, CopySlice copy_slice, Stream... stream) {
    return call_in_context([&] {
        require(copy && !copy->srcArray && !copy->dstArray);
        auto [width, height, depth] = copy->extent;
        for (size_t slice = 0; slice < depth; ++slice)
            check(MUresult(
                copy_slice(slice_start(copy->dstPtr, copy->dstPos, slice), copy->dstPtr.pitch,
                           slice_start(copy->srcPtr, copy->srcPos, slice), copy->srcPtr.pitch,
                           width, height, copy->kind, stream...)));
    });
}

template <class FillRow>
musaError_t fill_rows(const musaPitchedPtr &target, musaExtent extent, FillRow fill_row) {
    return call_in_context([&] {
        require(extent.width <= target.pitch);
        for (size_t slice = 0; slice < extent.depth; ++slice)
            for (size_t row = 0; row < extent.height; ++row)
                check(fill_row(address(slice_start(target, {0, row, 0}, slice))));
    });
}

// Managed memory is always where it is needed, so a hint about it is only checked.
musaError_t take_hint(const void *pointer) {
    return call_in_context([&] {
        int managed;
        check(muPointerGetAttribute(&managed, MU_POINTER_ATTRIBUTE_IS_MANAGED, address(pointer)));
        require(managed);
    });
}

// `usual` is the one direction that has the host at the other end.
void *symbol_part(const void *symbol, size_t bytes, size_t offset, musaMemcpyKind kind,
                  musaMemcpyKind usual) {
    MUdeviceptr start;
    size_t size;
    locate_symbol(symbol, &start, &size);
    require(offset <= size && bytes <= size - offset);
    require(kind == usual || kind == musaMemcpyDeviceToDevice || kind == musaMemcpyDefault,
            musaErrorInvalidMemcpyDirection);
    return reinterpret_cast<void *>(start + offset);
}

musaError_t allocate_nothing(void **pointer) {
    return call_in_context([&] {
        require(pointer);
        *pointer = nullptr;
    });
}

}  // namespace

musaError_t musaMalloc(void **pointer, size_t bytes) {
    return bytes ? forward(muMemAlloc, pointer, bytes) : allocate_nothing(pointer);
}

musaError_t musaMallocPitch(void **pointer, size_t *pitch, size_t width, size_t height) {
    if (!width || !height) return allocate_nothing(pointer);
    return forward(muMemAllocPitch, pointer, pitch, width, height, 16);
}

musaError_t musaMalloc3D(musaPitchedPtr *pointer, musaExtent extent) {
    size_t rows;
    if (!pointer) return remember(musaErrorInvalidValue);
    if (__builtin_mul_overflow(extent.height, extent.depth, &rows))
        return remember(musaErrorMemoryAllocation);
    *pointer = {nullptr, 0, extent.width, extent.height};
    return musaMallocPitch(&pointer->ptr, &pointer->pitch, extent.width, rows);
}

musaError_t musaMallocManaged(void **pointer, size_t bytes, unsigned flags) {
    return bytes ? forward(muMemAllocManaged, pointer, bytes, flags) : allocate_nothing(pointer);
}

musaError_t musaMallocAsync(void **pointer, size_t bytes, musaStream_t) {
    return musaMalloc(pointer, bytes);
}

musaError_t musaFree(void *pointer) { return forward(muMemFree, pointer); }
musaError_t musaFreeAsync(void *pointer, musaStream_t) { return musaFree(pointer); }
musaError_t musaMallocHost(void **pointer, size_t bytes) {
    return musaHostAlloc(pointer, bytes, 0);
}

musaError_t musaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    return forward(muMemHostAlloc, pointer, bytes, flags);
}

musaError_t musaFreeHost(void *pointer) { return forward(muMemFreeHost, pointer); }

musaError_t musaHostRegister(void *pointer, size_t bytes, unsigned flags) {
    return forward(muMemHostRegister, pointer, bytes, flags);
}

musaError_t musaHostUnregister(void *pointer) { return forward(muMemHostUnregister, pointer); }

musaError_t musaHostGetDevicePointer(void **mapped, void *pointer, unsigned flags) {
    return forward(muMemHostGetDevicePointer, mapped, pointer, flags);
}

musaError_t musaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    return forward(muMemGetInfo, free_bytes, total_bytes);
}

musaError_t musaMemPrefetchAsync(const void *pointer, size_t, int, musaStream_t) {
    return take_hint(pointer);
}

musaError_t musaMemAdvise(const void *pointer, size_t, musaMemoryAdvise, int) {
    return take_hint(pointer);
}

musaError_t musaStreamAttachMemAsync(musaStream_t, void *pointer, size_t, unsigned) {
    return take_hint(pointer);
}

musaError_t musaPointerGetAttributes(musaPointerAttributes *attributes, const void *pointer) {
    constexpr int NO_DEVICE = -2;
    return call_in_context([&] {
        require(attributes);
        *attributes = {musaMemoryTypeUnregistered, NO_DEVICE, nullptr, const_cast<void *>(pointer)};
        auto read = [&](void *value, MUpointer_attribute attribute) {
            return muPointerGetAttribute(value, attribute, address(pointer)) == MUSA_SUCCESS;
        };
        int managed;
        if (!read(&managed, MU_POINTER_ATTRIBUTE_IS_MANAGED)) return;
        read(&attributes->type, MU_POINTER_ATTRIBUTE_MEMORY_TYPE);
        read(&attributes->device, MU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
        read(&attributes->devicePointer, MU_POINTER_ATTRIBUTE_DEVICE_POINTER);
        if (managed) attributes->type = musaMemoryTypeManaged;
        if (attributes->type == musaMemoryTypeDevice) attributes->hostPointer = nullptr;
    });
}

musaError_t musaIpcGetMemHandle(musaIpcMemHandle_t *handle, void *pointer) {
    return forward(muIpcGetMemHandle, handle, pointer);
}

musaError_t musaIpcOpenMemHandle(void **pointer, musaIpcMemHandle_t handle, unsigned flags) {
    return forward(muIpcOpenMemHandle, pointer, __builtin_bit_cast(MUipcMemHandle, handle), flags);
}

musaError_t musaIpcCloseMemHandle(void *pointer) { return forward(muIpcCloseMemHandle, pointer); }

musaError_t musaMemcpy(void *target, const void *source, size_t bytes, musaMemcpyKind kind) {
    return call_in_context([&] { copy_now(target, source, bytes, kind); });
}

musaError_t musaMemcpyAsync(void *target, const void *source, size_t bytes, musaMemcpyKind kind,
                            musaStream_t stream) {
    return call_in_context([&] { copy_later(target, source, bytes, kind, stream); });
}

musaError_t musaMemcpy2D(void *target, size_t target_pitch, const void *source, size_t source_pitch,
                         size_t width, size_t height, musaMemcpyKind kind) {
    return copy_rows(target, target_pitch, source, source_pitch, width, height,
                     [&](void *to, const void *from) { copy_now(to, from, width, kind); });
}

musaError_t musaMemcpy2DAsync(void *target, size_t target_pitch, const void *source,
                              size_t source_pitch, size_t width, size_t height, musaMemcpyKind kind,
                              musaStream_t stream) {
    return copy_rows(
        target, target_pitch, source, source_pitch, width, height,
        [&](void *to, const void *from) { copy_later(to, from, width, kind, stream); });
}

musaError_t musaMemcpy3D(const musaMemcpy3DParms *copy) { return copy_slices(copy, musaMemcpy2D); }

musaError_t musaMemcpy3DAsync(const musaMemcpy3DParms *copy, musaStream_t stream) {
    return copy_slices(copy, musaMemcpy2DAsync, stream);
}

musaError_t musaMemcpyPeer(void *target, int target_device, const void *source, int source_device,
                           size_t bytes) {
    return call_in_context([&] {
        check(muMemcpyPeer(address(target), primary_context(target_device), address(source),
                           primary_context(source_device), bytes));
    });
}

musaError_t musaMemcpyPeerAsync(void *target, int target_device, const void *source,
                                int source_device, size_t bytes, musaStream_t stream) {
    return call_in_context([&] {
        check(muMemcpyPeerAsync(address(target), primary_context(target_device), address(source),
                                primary_context(source_device), bytes, stream));
    });
}

musaError_t musaMemset(void *target, int value, size_t bytes) {
    return forward(muMemsetD8, target, value, bytes);
}

musaError_t musaMemsetAsync(void *target, int value, size_t bytes, musaStream_t stream) {
    return forward(muMemsetD8Async, target, value, bytes, stream);
}

musaError_t musaMemset2D(void *target, size_t pitch, int value, size_t width, size_t height) {
    return musaMemset3D({target, pitch, width, height}, value, {width, height, 1});
}

musaError_t musaMemset2DAsync(void *target, size_t pitch, int value, size_t width, size_t height,
                              musaStream_t stream) {
    return fill_rows({target, pitch, width, height}, {width, height, 1},
                     [&](MUdeviceptr row) { return muMemsetD8Async(row, value, width, stream); });
}

musaError_t musaMemset3D(musaPitchedPtr target, int value, musaExtent extent) {
    return fill_rows(target, extent,
                     [&](MUdeviceptr row) { return muMemsetD8(row, value, extent.width); });
}

musaError_t musaGetSymbolAddress(void **pointer, const void *symbol) {
    return call([&] { locate_symbol(symbol, reinterpret_cast<MUdeviceptr *>(pointer), nullptr); });
}

musaError_t musaGetSymbolSize(size_t *bytes, const void *symbol) {
    return call([&] { locate_symbol(symbol, nullptr, bytes); });
}

musaError_t musaMemcpyToSymbol(const void *symbol, const void *source, size_t bytes, size_t offset,
                               musaMemcpyKind kind) {
    return call([&] {
        void *target = symbol_part(symbol, bytes, offset, kind, musaMemcpyHostToDevice);
        copy_now(target, source, bytes, kind);
    });
}

musaError_t musaMemcpyFromSymbol(void *target, const void *symbol, size_t bytes, size_t offset,
                                 musaMemcpyKind kind) {
    return call([&] {
        void *source = symbol_part(symbol, bytes, offset, kind, musaMemcpyDeviceToHost);
        copy_now(target, source, bytes, kind);
    });
}

musaError_t musaMemcpyToSymbolAsync(const void *symbol, const void *source, size_t bytes,
                                    size_t offset, musaMemcpyKind kind, musaStream_t stream) {
    return call([&] {
        void *target = symbol_part(symbol, bytes, offset, kind, musaMemcpyHostToDevice);
        copy_later(target, source, bytes, kind, stream);
    });
}

musaError_t musaMemcpyFromSymbolAsync(void *target, const void *symbol, size_t bytes, size_t offset,
                                      musaMemcpyKind kind, musaStream_t stream) {
    return call([&] {
        void *source = symbol_part(symbol, bytes, offset, kind, musaMemcpyDeviceToHost);
        copy_later(target, source, bytes, kind, stream);
    });
}
