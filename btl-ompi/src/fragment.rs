//! Send descriptors, laid out as Open MPI expects.

use std::ffi::c_void;
use std::mem::{MaybeUninit, offset_of};
use std::ptr::{self, NonNull};

use crate::host::{self, Code, Convertor, EndpointId, Module};

const BTL_OWNERSHIP: u32 = 2;
const ALWAYS_CALLBACK: u32 = 4;
const NO_ORDER: u8 = 255;

#[repr(C)]
struct Segment {
    start: *mut u8,
    len: u64,
}

/// `mca_btl_base_descriptor_t` from `des_segments` on.
#[repr(C)]
struct Descriptor {
    segments: *mut Segment,
    segment_count: usize,
    callback: Option<unsafe extern "C" fn(*mut Module, EndpointId, Fragment, Code)>,
    callback_data: [*mut c_void; 2],
    flags: u32,
    order: u8,
}

#[repr(C)]
struct Storage {
    /// Room for the descriptor's list item, whose size depends on how Open MPI was configured.
    list_item: MaybeUninit<[u64; 16]>,
    descriptor: Descriptor,
    segment: Segment,
    _data: Box<[MaybeUninit<u64>]>,
}

/// A descriptor from [`Fragment::new`] that has not been freed, as Open MPI points to it.
#[repr(transparent)]
pub(crate) struct Fragment(NonNull<c_void>);

impl Fragment {
    pub(crate) fn new(len: usize, flags: u32) -> Self {
        let storage = Box::into_raw(Box::new(Storage {
            list_item: MaybeUninit::uninit(),
            descriptor: Descriptor {
                segments: ptr::null_mut(),
                segment_count: 1,
                callback: None,
                callback_data: [ptr::null_mut(); 2],
                flags,
                order: NO_ORDER,
            },
            segment: Segment {
                start: ptr::null_mut(),
                len: len as u64,
            },
            _data: Box::new_uninit_slice(len.div_ceil(8)),
        }));
        // SAFETY: the storage has just been allocated, and the offset is inside its list item.
        unsafe {
            (*storage).descriptor.segments = &raw mut (*storage).segment;
            (*storage).segment.start = (*storage)._data.as_mut_ptr().cast();
            Self(NonNull::new_unchecked(
                storage.byte_add(Self::offset()).cast(),
            ))
        }
    }

    fn offset() -> usize {
        offset_of!(Storage, descriptor) - host::rs_host_descriptor_offset
    }

    fn storage(&self) -> *mut Storage {
        self.0.as_ptr().wrapping_byte_sub(Self::offset()).cast()
    }

    fn flags(&self) -> u32 {
        // SAFETY: the storage is live.
        unsafe { (*self.storage()).descriptor.flags }
    }

    /// What Open MPI has written, by the time that it sends the fragment.
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the segment is the storage's data, which Open MPI leaves alone until its callback.
        unsafe {
            let Segment { start, len } = (*self.storage()).segment;
            std::slice::from_raw_parts(start, len as usize)
        }
    }

    /// Ends a send. `code` is `None` if `btl_send` itself returns the completion, in which case the
    /// callback runs only if the descriptor's flags demand it.
    pub(crate) fn complete(self, to: EndpointId, code: Option<Code>) {
        let flags = self.flags();
        let code = code.or((flags & ALWAYS_CALLBACK != 0).then_some(Code::SUCCESS));
        // SAFETY: the storage is live, and the callback is the one that Open MPI has set for it. It
        // frees the fragment only if that is not the module's to do.
        unsafe {
            if let Some((callback, code)) = (*self.storage()).descriptor.callback.zip(code) {
                callback(host::module(), to, Self(self.0), code);
            }
        }
        if flags & BTL_OWNERSHIP != 0 {
            self.free();
        }
    }

    pub(crate) fn free(self) {
        // SAFETY: the storage came from a box, and this is its last use.
        drop(unsafe { Box::from_raw(self.storage()) });
    }

    /// Packs up to `len` bytes behind `reserve` bytes of header, and sets `len` to those packed.
    ///
    /// # Safety
    ///
    /// `convertor` must be ready for packing.
    pub(crate) unsafe fn pack(
        convertor: *mut Convertor,
        reserve: usize,
        len: &mut usize,
        flags: u32,
    ) -> Option<Self> {
        let fragment = Self::new(reserve + *len, flags);
        // SAFETY: the storage is live, and has room for `len` bytes behind the header.
        unsafe {
            let segment = &mut (*fragment.storage()).segment;
            let mut room = libc::iovec {
                iov_base: segment.start.add(reserve).cast(),
                iov_len: *len,
            };
            if *len > 0 && host::opal_convertor_pack(convertor, &mut room, &mut 1, len) < 0 {
                fragment.free();
                return None;
            }
            segment.len = (reserve + *len) as u64;
        }
        Some(fragment)
    }
}
