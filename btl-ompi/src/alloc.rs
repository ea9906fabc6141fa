//! The calls with which Open MPI gets and returns send descriptors.

use crate::fragment::Fragment;
use crate::host::{Code, Convertor, EndpointId, Module};
use crate::state::STATE;

/// A message's first fragment, whose length the receiver relies on.
const PRIORITY: u32 = 1;

#[unsafe(no_mangle)]
extern "C" fn rs_alloc(
    _: *mut Module,
    _: EndpointId,
    _order: u8,
    len: usize,
    flags: u32,
) -> Fragment {
    Fragment::new(len, flags)
}

#[unsafe(no_mangle)]
extern "C" fn rs_free(_: *mut Module, fragment: Fragment) -> Code {
    fragment.free();
    Code::SUCCESS
}

/// Packs up to `len` bytes behind `reserve` bytes of header. Contiguous data comes here only in a
/// synchronous send or for a receiver that has to unpack it.
///
/// # Safety
///
/// `convertor` must be ready for packing.
#[unsafe(no_mangle)]
unsafe extern "C" fn rs_prepare_src(
    _: *mut Module,
    to: EndpointId,
    convertor: *mut Convertor,
    _order: u8,
    reserve: usize,
    len: &mut usize,
    flags: u32,
) -> Option<Fragment> {
    // A fragment of one frame is lent to the receiver, and a longer one must land first.
    if flags & PRIORITY == 0
        && let Some(sizes) = STATE.lock().sizes(to)
    {
        *len = (*len).min(sizes.frame.saturating_sub(reserve).max(1024));
    }
    // SAFETY: the caller's promise.
    unsafe { Fragment::pack(convertor, reserve, len, flags) }
}
