// A back end that ggml loads as its CUDA one, for machines without a card. Each of its cards is the CPU's device under
// another name, so it really computes. STAND_IN_CARDS lists their free MiB, and it obeys CUDA_VISIBLE_DEVICES.
// With STAND_IN_ERROR it fails to start, as the real one does.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// As in ggml-backend-impl.h.
typedef struct { void *name, *description, *memory, *type, *others[11], *registry, *context; } Device;
typedef struct Registry {
    int version;
    void *name, *count;
    Device *(*device)(struct Registry *, size_t);
    void *extension, *context;
} Registry;
void ggml_log_internal(int level, const char *format, ...);

typedef struct { Device device; char name[16], description[32]; size_t bytes; } Card;
static Card cards[8];
static size_t count;
static Registry registry;

static const char *name(Card *card) { return card->name; }
static const char *description(Card *card) { return card->description; }
static void memory(Card *card, size_t *free, size_t *total) { *free = *total = card->bytes; }
static int type(Card *card) { return 1; }
static const char *registry_name(Registry *self) { return "CUDA"; }
static size_t device_count(Registry *self) { return count; }
static Device *device(Registry *self, size_t index) { return &cards[index].device; }

Registry *ggml_backend_init(void) {
    Registry *cpu = ((Registry * (*)(void)) dlsym(dlopen(CPU_BACK_END, RTLD_NOW), "ggml_backend_init"))();
    registry = (Registry){cpu->version, registry_name, device_count, device};
    if (getenv("STAND_IN_ERROR")) {
        ggml_log_internal(4, "ggml_cuda_init: failed to initialize CUDA: %s\n", getenv("STAND_IN_ERROR"));
        return &registry;
    }
    char *sizes = getenv("STAND_IN_CARDS"), *visible = getenv("CUDA_VISIBLE_DEVICES");
    for (int number = 0; *sizes; number++) {
        size_t bytes = strtoul(sizes, &sizes, 10) << 20;
        if (visible && !strchr(visible, '0' + number)) continue;
        Card *card = &cards[count];
        *card = (Card){*cpu->device(cpu, 0), .bytes = bytes};
        card->device.name = name, card->device.description = description, card->device.memory = memory;
        card->device.type = type, card->device.registry = &registry;
        sprintf(card->name, "CUDA%zu", count++);
        sprintf(card->description, "Stand-in %d", number);
    }
    return &registry;
}
