/* The file that Open MPI loads. It links nothing of Open MPI's, so it loads into any release, and
 * brings in the rest of the component only if the host is the one that it was built for. */
#include "opal_config.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "opal/constants.h"
#include "opal/mca/btl/btl.h"
#include "opal/util/proc.h"

#define TEXT(value) #value
#define SERIES(major, minor) TEXT(major) "." TEXT(minor)
#define BUILT_FOR SERIES(OPAL_MAJOR_VERSION, OPAL_MINOR_VERSION)

static int load(void);

mca_btl_base_component_t mca_btl_rs_component = {
    .btl_version = {MCA_BTL_DEFAULT_VERSION("rs"), .mca_register_component_params = load},
};

/* The launcher cannot gather messages yet, so one rank speaks for each host. */
static int decline(const char *version, const char *reason)
{
    const char *rank = getenv("OMPI_COMM_WORLD_LOCAL_RANK");
    if (!rank || !strcmp(rank, "0"))
        fprintf(stderr,
                "[ompi] built for another Open MPI\n"
                "  The BTL component rs was built for Open MPI " BUILT_FOR ", and this is %s.\n"
                "  It is not used, because %s.\n"
                "  Run scripts/ompi-component again with this Open MPI first on the PATH.\n",
                version ? version : "an unknown release", reason);
    return OPAL_ERR_NOT_AVAILABLE;
}

static bool has_size(void *host, const char *class_name, size_t size)
{
    const opal_class_t *found = dlsym(host, class_name);
    return found && found->cls_sizeof == size;
}

#define AGREES(host, type) has_size(host, #type "_class", sizeof(type))

static int load(void)
{
    /* The caller is in the host's libopen-pal, whose symbols are not global under Python. */
    Dl_info caller;
    void *host = dladdr(__builtin_return_address(0), &caller)
                     ? dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD)
                     : NULL;
    const char *version = dlsym(host, "opal_version_string");
    if (!version
        || (strncmp(version, BUILT_FOR ".", strlen(BUILT_FOR ".")) && strcmp(version, OPAL_IDENT_STRING)))
        return decline(version, "the releases differ");
    if (!AGREES(host, mca_btl_base_descriptor_t) || !AGREES(host, mca_rcache_base_registration_t)
        || !AGREES(host, opal_convertor_t) || !AGREES(host, opal_proc_t))
        return decline(version, "the two were configured with other options, such as --enable-debug");

    /* It is never closed, since it has handlers for fork and thread exit. */
    void *rest = dlopen("$ORIGIN/libbtl_ompi.so", RTLD_NOW);
    bool (*attach)(mca_btl_base_component_t *) = rest ? dlsym(rest, "rs_attach") : NULL;
    if (!attach)
        return decline(version, dlerror());
    if (!attach(&mca_btl_rs_component))
        return decline(version, "only one of the two was configured for CUDA");
    return OPAL_SUCCESS;
}
