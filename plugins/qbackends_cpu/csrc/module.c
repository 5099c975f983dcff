/* The Python binding. It takes addresses, which the caller has checked; _native.pyi has the
 * signatures. A weight is three arguments: its qb_shape as bytes, its address and its size. */
#include <Python.h>

#include "decoder.h"

/* The instruction sets that this machine runs. Written once, at import. */
static const qb_isa *usable[8];
static int64_t usable_count;

static PyObject *refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return NULL;
}

static bool parse_numbers(PyObject *const *args, int64_t *numbers, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        /* Addresses may have their top bits set. */
        numbers[i] = (int64_t)PyLong_AsUnsignedLongLong(args[i]);
        if (numbers[i] == -1 && PyErr_Occurred()) return false;
    }
    return true;
}

/* Reads the weight, then `count` integers that are not negative. */
static bool parse(PyObject *const *args, Py_ssize_t given, qb_weight *weight, int64_t *numbers,
                  Py_ssize_t count) {
    char *bytes;
    Py_ssize_t length;
    qb_shape shape = {0};
    if (given != 3 + count) return refuse("wrong number of arguments");
    if (PyBytes_AsStringAndSize(args[0], &bytes, &length) < 0) return false;
    if (length != sizeof shape && length != offsetof(qb_shape, has_offsets))
        return refuse("the extension was built from other sources; reinstall qbackends");
    memcpy(&shape, bytes, (size_t)length);
    const uint8_t *data = PyLong_AsVoidPtr(args[1]);
    if (PyErr_Occurred()) return false;
    int64_t size = PyLong_AsLongLong(args[2]);
    if (size == -1 && PyErr_Occurred()) return false;
    if (!qb_describe(weight, &shape, data) || size != weight->panels * weight->panel_bytes ||
        (size && !data))
        return refuse("the packed weight does not match its layer");
    return parse_numbers(args + 3, numbers, count);
}

static void *address(int64_t number) { return (void *)(uintptr_t)number; }

static int threads_within_reason(int64_t wanted) { return (int)qb_max(1, qb_min(wanted, 4096)); }

static PyObject *matmul(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    enum { ISA, DTYPE, ROWS, X, Y, THREADS, COUNT };
    qb_weight weight;
    int64_t n[COUNT];
    bool done;
    if (!parse(args, given, &weight, n, COUNT)) return NULL;
    if (n[ISA] < 0 || n[ISA] >= usable_count || n[DTYPE] < 0 || n[DTYPE] > BFLOAT16 || n[ROWS] < 0)
        return refuse("unknown instruction set, dtype or row count");
    if (n[ROWS] && weight.shape.outputs && !(n[X] && n[Y]))
        return refuse("the input has no memory");
    Py_BEGIN_ALLOW_THREADS;
    done = qb_matmul(usable[n[ISA]], &weight, (qb_dtype)n[DTYPE], n[ROWS], address(n[X]),
                     address(n[Y]), threads_within_reason(n[THREADS]));
    Py_END_ALLOW_THREADS;
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *decode(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    enum { ISA, MODEL, RUNS, RUN_COUNT, X, HIDDEN, LOGITS, THREADS, COUNT };
    int64_t n[COUNT];
    bool done;
    if (given != COUNT) return refuse("wrong number of arguments");
    if (!parse_numbers(args, n, COUNT)) return NULL;
    if (n[ISA] < 0 || n[ISA] >= usable_count) return refuse("unknown instruction set");
    const qb_batch batch = {address(n[MODEL]), address(n[RUNS]),   n[RUN_COUNT],
                            address(n[X]),     address(n[HIDDEN]), address(n[LOGITS])};
    Py_BEGIN_ALLOW_THREADS;
    done = qb_decode(usable[n[ISA]], &batch, threads_within_reason(n[THREADS]));
    Py_END_ALLOW_THREADS;
    if (!done) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *rows(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    enum { ROWS, INDEX, OUT, COUNT };
    qb_weight weight;
    int64_t n[COUNT], done = 0;
    if (!parse(args, given, &weight, n, COUNT)) return NULL;
    if (n[ROWS] && !(n[INDEX] && n[OUT])) return refuse("the index has no memory");
    Py_BEGIN_ALLOW_THREADS;
    for (; done < n[ROWS]; done++) {
        int64_t row;
        memcpy(&row, (const char *)address(n[INDEX]) + done * 8, 8);
        if (row < 0 || row >= weight.shape.outputs) break;
        qb_read_row(&weight, row, (float *)address(n[OUT]) + done * weight.shape.inputs);
    }
    Py_END_ALLOW_THREADS;
    return PyBool_FromLong(done == n[ROWS]);
}

static PyObject *pack_codes(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    qb_weight weight;
    enum { PACKED, THREADS, COUNT };
    int64_t n[COUNT];
    if (!parse(args, given, &weight, n, COUNT)) return NULL;
    if (weight.panels && !n[PACKED]) return refuse("the codes have no memory");
    Py_BEGIN_ALLOW_THREADS;
    qb_pack_codes(&weight, (uint8_t *)weight.data, address(n[PACKED]),
                  threads_within_reason(n[THREADS]));
    Py_END_ALLOW_THREADS;
    Py_RETURN_NONE;
}

static PyObject *isas(PyObject *module, PyObject *unused) {
    PyObject *names = PyTuple_New(usable_count);
    for (int64_t i = 0; names && i < usable_count; i++) {
        PyObject *name = PyUnicode_FromString(usable[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

#define FAST(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {
    FAST(matmul), FAST(decode), FAST(rows), FAST(pack_codes), {"isas", isas, METH_NOARGS, NULL}, {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    int64_t count = 0;
    for (const qb_isa *const *isa = qb_isas; *isa; isa++)
        if ((*isa)->supported()) usable[count++] = *isa;
    usable_count = count;
    const char *threads = qb_find_threads();
    PyObject *module = PyModule_Create(&definition);
    const long struct_bytes = sizeof(qb_part) + sizeof(qb_layer) + sizeof(qb_model) + sizeof(qb_run);
    if (module && (PyModule_AddStringConstant(module, "THREADS", threads ? threads : "") < 0 ||
                   PyModule_AddIntConstant(module, "STRUCT_BYTES", struct_bytes) < 0 ||
                   PyModule_AddStringConstant(module, "COMPILER", __VERSION__) < 0))
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    /* Nothing here relies on the GIL. Without this, the import would turn it on for the process. */
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0) Py_CLEAR(module);
#endif
    return module;
}
