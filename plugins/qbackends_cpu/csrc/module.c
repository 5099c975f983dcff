/* The Python binding. It takes addresses, which the caller has checked; _native.pyi has the
 * signatures. A weight is three arguments: its qb_shape as bytes, its address and its size. */
#include <Python.h>

#include "qb.h"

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
    qb_shape shape;
    if (given != 3 + count) return refuse("wrong number of arguments");
    if (PyBytes_AsStringAndSize(args[0], &bytes, &length) < 0) return false;
    if (length != sizeof shape)
        return refuse("the extension was built from other sources; reinstall qbackends");
    memcpy(&shape, bytes, sizeof shape);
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

/* The arguments that every product starts with. Each weight follows, with its result's address. */
enum { ISA, DTYPE, ROWS, X, THREADS, TURNS, COMMON };
enum { MOST_PRODUCTS = 4 };

/* Reads the common arguments, and the weights from `first` on. Gives their number, or 0. */
static int64_t parse_products(PyObject *const *args, Py_ssize_t given, Py_ssize_t first,
                              int64_t n[COMMON], qb_product products[MOST_PRODUCTS]) {
    const int64_t count = (given - first) / 4;
    if (count < 1 || count > MOST_PRODUCTS || given != first + 4 * count)
        return !!refuse("wrong number of arguments");
    if (!parse_numbers(args, n, COMMON)) return 0;
    if (n[ISA] < 0 || n[ISA] >= usable_count || n[DTYPE] < 0 || n[DTYPE] > BFLOAT16 || n[ROWS] < 0)
        return !!refuse("unknown instruction set, dtype or row count");
    n[THREADS] = qb_max(1, qb_min(n[THREADS], 4096));
    for (int64_t i = 0, y; i < count; i++) {
        const qb_shape *shape = &products[i].weight.shape;
        if (!parse(args + first + 4 * i, 4, &products[i].weight, &y, 1)) return 0;
        if (shape->inputs != products->weight.shape.inputs)
            return !!refuse("the weights take different inputs");
        if (n[ROWS] && shape->outputs && !(n[X] && y)) return !!refuse("the input has no memory");
        products[i].y = address(y);
    }
    return count;
}

static bool multiply(const int64_t n[COMMON], const qb_product *products, int64_t count,
                     const uint8_t *x) {
    bool done;
    Py_BEGIN_ALLOW_THREADS;
    done = qb_matmul(usable[n[ISA]], products, count, (qb_dtype)n[DTYPE], n[ROWS], x,
                     (int)n[THREADS], n[TURNS]);
    Py_END_ALLOW_THREADS;
    return done;
}

static PyObject *matmul(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    qb_product products[MOST_PRODUCTS];
    int64_t n[COMMON];
    const int64_t count = parse_products(args, given, COMMON, n, products);
    if (!count) return NULL;
    if (!multiply(n, products, count, address(n[X]))) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

/* Products with the steps round them. An address of 0 leaves its step out. */
static PyObject *fused_matmuls(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    enum { NORM = COMMON, TIMES, PLUS, EPS, FIRST };
    qb_product products[MOST_PRODUCTS];
    int64_t n[EPS];
    const int64_t count = parse_products(args, given, FIRST, n, products);
    if (!count || !parse_numbers(args + NORM, n + NORM, EPS - NORM)) return NULL;
    const double eps = PyFloat_AsDouble(args[EPS]);
    if (eps == -1 && PyErr_Occurred()) return NULL;
    if (n[DTYPE] == FLOAT16 || !n[X]) return refuse("the input is float16, or has no memory");
    const qb_dtype dtype = (qb_dtype)n[DTYPE];
    const int64_t width = products->weight.shape.inputs;
    const uint8_t *x = address(n[X]);
    uint8_t *scratch = NULL;
    if ((n[NORM] || n[TIMES]) && !(scratch = PyMem_Malloc(n[ROWS] * width * qb_size(dtype))))
        return PyErr_NoMemory();
    if (n[NORM]) qb_rms_norm(dtype, n[ROWS], width, x, address(n[NORM]), (float)eps, scratch);
    if (n[TIMES])
        qb_times(dtype, n[ROWS] * width, n[NORM] ? scratch : x, address(n[TIMES]), scratch);
    const bool done = multiply(n, products, count, scratch ? scratch : x);
    PyMem_Free(scratch);
    if (!done) return PyErr_NoMemory();
    for (int64_t i = 0; n[PLUS] && i < count; i++)
        qb_plus(dtype, n[ROWS] * products[i].weight.shape.outputs, address(n[PLUS]), products[i].y);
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
    int64_t packed;
    if (!parse(args, given, &weight, &packed, 1)) return NULL;
    if (weight.panels && !packed) return refuse("the codes have no memory");
    uint8_t *data = (uint8_t *)weight.data;
    const size_t size = (size_t)(weight.panels * weight.panel_bytes);
    Py_BEGIN_ALLOW_THREADS;
    if (size) memset(data, 0, size);
    qb_pack_codes(&weight, data, address(packed));
    Py_END_ALLOW_THREADS;
    Py_RETURN_NONE;
}

static PyObject *rms_norm(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    enum { DTYPE, ROWS, WIDTH, X, WEIGHT, Y, COUNT };
    int64_t n[COUNT];
    if (given != COUNT + 1) return refuse("wrong number of arguments");
    if (!parse_numbers(args, n, COUNT)) return NULL;
    const double eps = PyFloat_AsDouble(args[COUNT]);
    if (eps == -1 && PyErr_Occurred()) return NULL;
    if (!(n[X] && n[WEIGHT] && n[Y])) return refuse("a tensor has no memory");
    qb_rms_norm((qb_dtype)n[DTYPE], n[ROWS], n[WIDTH], address(n[X]), address(n[WEIGHT]),
                (float)eps, address(n[Y]));
    Py_RETURN_NONE;
}

static PyObject *rotate(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    enum { DTYPE, X, COS, SIN, Y, HEADS, COUNT = HEADS + sizeof(qb_heads) / sizeof(int64_t) };
    int64_t n[COUNT];
    qb_heads heads;
    if (given != COUNT) return refuse("wrong number of arguments");
    if (!parse_numbers(args, n, COUNT)) return NULL;
    memcpy(&heads, n + HEADS, sizeof heads);
    if (!(n[X] && n[COS] && n[SIN] && n[Y])) return refuse("a tensor has no memory");
    if (heads.x_strides[3] != 1 || heads.y_strides[3] != 1) return refuse("a row has gaps");
    qb_rotate((qb_dtype)n[DTYPE], &heads, address(n[X]), address(n[COS]), address(n[SIN]),
              address(n[Y]));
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
    FAST(matmul), FAST(fused_matmuls), FAST(rows), FAST(pack_codes), FAST(rms_norm), FAST(rotate),
    {"isas", isas, METH_NOARGS, NULL}, {0},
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
    if (module && (PyModule_AddStringConstant(module, "THREADS", threads ? threads : "") < 0 ||
                   PyModule_AddStringConstant(module, "COMPILER", __VERSION__) < 0))
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    /* Nothing here relies on the GIL. Without this, the import would turn it on for the process. */
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0) Py_CLEAR(module);
#endif
    return module;
}
