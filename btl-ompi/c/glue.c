/* What the Rust side cannot do by itself: Open MPI's macros, inline functions and structures.
 * src/host.rs is the other side of this file. */
#include "opal_config.h"

#include "opal/mca/btl/base/base.h"
#include "opal/mca/btl/btl.h"
#include "opal/mca/rcache/base/base.h"
#include "opal/util/proc.h"
#if OPAL_MAJOR_VERSION >= 5
#include "opal/mca/pmix/pmix-internal.h"
#define GLOBAL_SCOPE PMIX_GLOBAL
#else
#include "opal/mca/pmix/pmix.h"
#define GLOBAL_SCOPE OPAL_PMIX_GLOBAL
#endif

/* The values and layouts that src/host.rs and src/fragment.rs repeat. */
#define SAME(a, b) _Static_assert((a) == (b), #a)
#define FIELD(name) (offsetof(mca_btl_base_descriptor_t, name) - offsetof(mca_btl_base_descriptor_t, des_segments))
SAME(OPAL_ERROR, -1);
SAME(OPAL_ERR_OUT_OF_RESOURCE, -2);
SAME(OPAL_ERR_RESOURCE_BUSY, -4);
SAME(OPAL_ERR_NOT_SUPPORTED, -8);
SAME(OPAL_ERR_UNREACH, -12);
SAME(MCA_BTL_DES_FLAGS_PRIORITY | MCA_BTL_DES_FLAGS_BTL_OWNERSHIP << 4 | MCA_BTL_DES_SEND_ALWAYS_CALLBACK << 8, 0x421);
SAME(MCA_BTL_REG_FLAG_LOCAL_WRITE | MCA_BTL_REG_FLAG_REMOTE_READ << 4 | MCA_BTL_REG_FLAG_REMOTE_WRITE << 8
         | MCA_BTL_REG_FLAG_REMOTE_ATOMIC << 12, 0x8421);
SAME(MCA_BTL_ATOMIC_ADD, 1);
SAME(MCA_BTL_REG_HANDLE_MAX_SIZE, 256);
SAME(sizeof(mca_btl_base_segment_t), 16);
SAME(FIELD(des_cbfunc), 16);
SAME(FIELD(des_flags), 40);
SAME(FIELD(order), 44);
SAME(sizeof(opal_free_list_item_t) <= 128, 1);

const size_t rs_host_descriptor_offset = offsetof(mca_btl_base_descriptor_t, des_segments);

#define IN_RUST(type, name) extern __typeof__(*(mca_btl_base_module_##type##_fn_t) 0) name
IN_RUST(add_procs, rs_add_procs);
IN_RUST(del_procs, rs_del_procs);
IN_RUST(finalize, rs_finalize);
IN_RUST(alloc, rs_alloc);
IN_RUST(free, rs_free);
IN_RUST(prepare, rs_prepare_src);
IN_RUST(send, rs_send);
IN_RUST(sendi, rs_sendi);
IN_RUST(put, rs_put);
IN_RUST(get, rs_get);
IN_RUST(atomic_op64, rs_atomic_op);
IN_RUST(atomic_fop64, rs_atomic_fop);
IN_RUST(atomic_cswap64, rs_atomic_cswap);
IN_RUST(flush, rs_flush);
IN_RUST(register_mem, rs_register_mem);
IN_RUST(deregister_mem, rs_deregister_mem);
IN_RUST(dump, rs_dump);
void rs_register_params(void);
size_t rs_open(void);
int rs_progress(void);
void *rs_cache_fill(void *base, size_t size, uint32_t access);
void rs_cache_drop(void *handle);

static mca_btl_base_module_error_cb_fn_t on_error;

static int register_error(mca_btl_base_module_t *btl, mca_btl_base_module_error_cb_fn_t callback)
{
    on_error = callback;
    return OPAL_SUCCESS;
}

mca_btl_base_module_t rs_host_module;

static const mca_btl_base_module_t defaults = {
    /* With ob1's header it is one frame of sm. */
    .btl_eager_limit = 16 << 10,
    .btl_rndv_eager_limit = 16 << 10,
    .btl_max_send_size = 128 << 10,
    /* ob1 never cuts a long message into puts, and gets it whole. */
    .btl_rdma_pipeline_send_length = 1 << 20,
    .btl_rdma_pipeline_frag_size = 1 << 30,
    .btl_min_rdma_pipeline_size = SIZE_MAX / 2,
    .btl_get_limit = 1 << 30,
    .btl_put_limit = 1 << 30,
    .btl_exclusivity = MCA_BTL_EXCLUSIVITY_DEFAULT,
    .btl_latency = 2,
    .btl_bandwidth = 100000,
    .btl_flags = MCA_BTL_FLAGS_SEND | MCA_BTL_FLAGS_RDMA | MCA_BTL_FLAGS_RDMA_FLUSH
#if OPAL_MAJOR_VERSION >= 5
                 | MCA_BTL_FLAGS_RDMA_REMOTE_COMPLETION
#endif
                 | MCA_BTL_FLAGS_ATOMIC_OPS | MCA_BTL_FLAGS_ATOMIC_FOPS,
    .btl_atomic_flags = MCA_BTL_ATOMIC_SUPPORTS_ADD | MCA_BTL_ATOMIC_SUPPORTS_CSWAP | MCA_BTL_ATOMIC_SUPPORTS_GLOB,
    .btl_registration_handle_size = MCA_BTL_REG_HANDLE_MAX_SIZE,
    .btl_add_procs = rs_add_procs,
    .btl_del_procs = rs_del_procs,
    .btl_finalize = rs_finalize,
    .btl_alloc = rs_alloc,
    .btl_free = rs_free,
    .btl_prepare_src = rs_prepare_src,
    .btl_send = rs_send,
    .btl_sendi = rs_sendi,
    .btl_put = rs_put,
    .btl_get = rs_get,
    .btl_atomic_op = rs_atomic_op,
    .btl_atomic_fop = rs_atomic_fop,
    .btl_atomic_cswap = rs_atomic_cswap,
    .btl_flush = rs_flush,
    .btl_register_mem = rs_register_mem,
    .btl_deregister_mem = rs_deregister_mem,
    .btl_register_error = register_error,
    .btl_dump = rs_dump,
};

#define COMPONENT (&rs_host_module.btl_component->btl_version)

static mca_btl_base_module_t **init(int *count, bool progress_threads, bool mpi_threads)
{
    mca_btl_base_module_t **modules = malloc(sizeof *modules), *btl = &rs_host_module;
    size_t longest = modules ? rs_open() : 0;
    *count = longest > 0;
    if (!*count)
        return free(modules), NULL;
    btl->btl_get_limit = btl->btl_get_limit < longest ? btl->btl_get_limit : longest;
    /* With only puts, ob1 would write to memory that it has registered for reading. */
    if (!(btl->btl_flags & MCA_BTL_FLAGS_GET))
        btl->btl_flags &= ~MCA_BTL_FLAGS_PUT;
    *modules = btl;
    return modules;
}

/* Fails if the module has CUDA's fields here or in the host, and not in both. */
bool rs_attach(mca_btl_base_component_t *component)
{
    rs_host_module = defaults;
    rs_host_module.btl_component = component;
    mca_btl_base_param_register(COMPONENT, &rs_host_module);
#if OPAL_MAJOR_VERSION >= 5
    if ((mca_base_var_find("opal", "btl", "rs", "accelerator_eager_limit") >= 0) != OPAL_CUDA_GDR_SUPPORT)
#else
    if ((mca_base_var_find("opal", "btl", "rs", "cuda_eager_limit") >= 0) != OPAL_CUDA_GDR_SUPPORT
        || (mca_base_var_find("opal", "btl", "rs", "cuda_max_send_size") >= 0) != OPAL_CUDA_SUPPORT)
#endif
        return false;
    component->btl_init = init;
    component->btl_progress = rs_progress;
    rs_register_params();
    return true;
}

void rs_host_register_param(const char *name, const char *help, char **value)
{
    mca_base_component_var_register(COMPONENT, name, help, MCA_BASE_VAR_TYPE_STRING, NULL, 0, 0, OPAL_INFO_LVL_1,
                                    MCA_BASE_VAR_SCOPE_READONLY, value);
}

bool rs_host_publish(const void *address, size_t len)
{
    int result;
    OPAL_MODEX_SEND(result, GLOBAL_SCOPE, COMPONENT, (void *) address, len);
    return result == OPAL_SUCCESS;
}

void *rs_host_look_up(opal_proc_t *proc, size_t *len)
{
    int result;
    uint8_t *address = NULL;
    OPAL_MODEX_RECV(result, COMPONENT, &proc->proc_name, &address, len);
    return result == OPAL_SUCCESS ? address : NULL;
}

uint32_t rs_host_job(const opal_proc_t *proc) { return proc->proc_name.jobid; }

uint32_t rs_host_rank(const opal_proc_t *proc) { return proc->proc_name.vpid; }

const void *rs_host_contiguous(const opal_convertor_t *convertor)
{
    void *data;
#if OPAL_MAJOR_VERSION >= 5
    if (opal_convertor_on_device(convertor))
        return NULL;
#endif
    if (opal_convertor_need_buffers(convertor))
        return NULL;
    opal_convertor_get_current_pointer(convertor, &data);
    return data;
}

void rs_host_deliver(void *endpoint, mca_btl_base_tag_t tag, void *data, size_t len)
{
    const mca_btl_active_message_callback_t *to = &mca_btl_base_active_message_trigger[tag];
    mca_btl_base_segment_t segment = {.seg_addr.pval = data, .seg_len = len};
#if OPAL_MAJOR_VERSION >= 5
    to->cbfunc(&rs_host_module, &(mca_btl_base_receive_descriptor_t) {endpoint, &segment, 1, tag, to->cbdata});
#else
    mca_btl_base_descriptor_t descriptor;
    descriptor.des_segments = &segment;
    descriptor.des_segment_count = 1;
    to->cbfunc(&rs_host_module, tag, &descriptor, to->cbdata);
#endif
}

/* 4.1 takes the text for a format, so it is a constant. */
void rs_host_fail(opal_proc_t *proc)
{
    /* With fault tolerance, Open MPI survives only a failure that names its process. The launcher
     * reports the others. */
    const bool *survives = NULL;
    mca_base_var_get_value(mca_base_var_find("ompi", "mpi", "ft", "enable"), &survives, NULL, NULL);
    if (!proc && survives && *survives)
        return;
    if (!on_error)
        abort();
    on_error(&rs_host_module, MCA_BTL_ERROR_FLAGS_FATAL, proc, "the BTL component rs, which has lost a peer");
}

const char *rs_host_job_folder(void) { return opal_process_info.job_session_dir; }

bool rs_host_is_verbose(void) { return opal_btl_base_framework.framework_verbose > 0; }

/* The registration cache. Each of its entries holds one of src/memory.rs's handles. */
typedef struct {
    mca_rcache_base_registration_t super;
    void *handle;
} entry_t;

static mca_rcache_base_module_t *cache;

static int fill(void *unused, void *base, size_t size, mca_rcache_base_registration_t *entry)
{
    ((entry_t *) entry)->handle = rs_cache_fill(base, size, entry->access_flags);
    return ((entry_t *) entry)->handle ? OPAL_SUCCESS : OPAL_ERR_OUT_OF_RESOURCE;
}

static int drop(void *unused, mca_rcache_base_registration_t *entry)
{
    rs_cache_drop(((entry_t *) entry)->handle);
    return OPAL_SUCCESS;
}

void rs_host_open_cache(void)
{
    mca_rcache_base_resources_t resources = {"rs", NULL, sizeof(entry_t), fill, drop};
    cache = mca_rcache_base_module_create("grdma", NULL, &resources);
}

void rs_host_close_cache(void)
{
    if (cache)
        mca_rcache_base_module_destroy(cache);
    cache = NULL;
}

void *rs_host_acquire(void *base, size_t size, uint32_t access, void **handle)
{
    mca_rcache_base_registration_t *entry;
    if (!cache || cache->rcache_register(cache, base, size, 0, access, &entry) != OPAL_SUCCESS)
        return NULL;
    *handle = ((entry_t *) entry)->handle;
    return entry;
}

void rs_host_release(mca_rcache_base_registration_t *entry) { cache->rcache_deregister(cache, entry); }
