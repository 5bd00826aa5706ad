/* stoker.images._kernels: checks every size, then runs a kernel without the GIL.
 *
 * An image is a two-dimensional buffer of uint8 (gray) or uint32 (color). _kernels.pyi lists the
 * functions.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>

#include "kernels.h"

#define MAX_CHANNELS 4
/* Keeps every float that becomes an int in range. */
#define MAX_FACTOR 1e5

/* The buffers of one call, which `finish` releases. */
typedef struct {
    Py_buffer views[3];
    void *copies[3];
    int count;
} Call;

static PyObject *finish(Call *call) {
    for (int i = 0; i < call->count; i++) {
        PyBuffer_Release(&call->views[i]);
        free(call->copies[i]);
    }
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static Py_buffer *acquire(Call *call, PyObject *object, int flags) {
    Py_buffer *view = &call->views[call->count];
    if (PyObject_GetBuffer(object, view, flags) < 0) return NULL;
    call->count++;
    return view;
}

static Py_buffer *acquire_image(Call *call, PyObject *object, int flags, Plane *plane) {
    Py_buffer *view = acquire(call, object, flags);
    if (!view || !require(view->ndim == 2 && (view->itemsize == 1 || view->itemsize == 4),
                          "an image has two dimensions, and 1 or 4 bytes in a pixel"))
        return NULL;
    const Py_ssize_t height = view->shape[0], width = view->shape[1];
    const size_t offsets = (size_t)view->buf | view->strides[0] | view->strides[1];
    if (!require(width > 0 && height > 0 && width <= MAX_SIDE && height <= MAX_SIDE,
                 "a side of the image is empty or too long") ||
        !require(offsets % view->itemsize == 0, "the pixels are not aligned"))
        return NULL;
    *plane = (Plane){view->buf, view->strides[0], width, height, view->itemsize};
    return view;
}

/* A mirrored or transposed view is first copied into plain rows. */
static bool input(Call *call, PyObject *object, Plane *plane) {
    const Py_buffer *view = acquire_image(call, object, PyBUF_STRIDES, plane);
    if (!view || view->strides[1] == plane->depth) return view;
    plane->stride = plane->width * plane->depth;
    plane->data = call->copies[call->count - 1] = malloc(plane->stride * plane->height);
    if (!plane->data) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    gather(view->buf, view->strides[0], view->strides[1], plane);
    Py_END_ALLOW_THREADS
    return true;
}

static bool output(Call *call, PyObject *object, Plane *plane) {
    const Py_buffer *view = acquire_image(call, object, PyBUF_STRIDED, plane);
    return view && require(plane->width == 1 || view->strides[1] == plane->depth,
                           "the output's pixels are not adjacent");
}

static bool same_size(const Plane *a, const Plane *b) {
    return require(a->width == b->width && a->height == b->height, "the images differ in size");
}

static bool has_depth(const Plane *plane, int depth) {
    return require(plane->depth == depth, "an image has the wrong number of bytes in a pixel");
}

static bool is_moderate(double factor) {
    return require(fabs(factor) <= MAX_FACTOR, "a factor is too large");
}

static size_t values_in(const Plane *plane) {
    return (size_t)plane->width * plane->height * (plane->depth == 4 ? 3 : 1);
}

/* Tensors have no buffer interface, so they come as (address, number of bytes). */
typedef struct {
    void *data;
    size_t size;
} Memory;

static int to_memory(PyObject *pair, Memory *memory) {
    unsigned long long address, size;
    if (!require(PyTuple_Check(pair), "memory is a tuple of an address and a size") ||
        !PyArg_ParseTuple(pair, "KK", &address, &size))
        return false;
    *memory = (Memory){(void *)(uintptr_t)address, size};
    return require(address != 0, "the tensor has no memory");
}

static bool holds_floats(Memory memory, size_t count) {
    return require(memory.size == count * sizeof(float) && (size_t)memory.data % sizeof(float) == 0,
                   "the tensor's size or alignment is wrong");
}

#define WITHOUT_GIL(statement)                                 \
    do {                                                       \
        Py_BEGIN_ALLOW_THREADS statement; Py_END_ALLOW_THREADS \
    } while (0)
#define FUNCTION(name) static PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *args)

static bool on_axis(Axis axis, int start, long long stop) {
    return require(axis.filter >= LANCZOS && axis.filter <= BOX && axis.in_size > 0 &&
                       axis.in_size <= MAX_SIDE && axis.out_size <= MAX_SIDE && start >= 0 &&
                       start < stop && stop <= axis.out_size,
                   "the filter is unknown, or the range is not on the axis");
}

FUNCTION(support) {
    Axis axis;
    int start, stop, low, high;
    if (!PyArg_ParseTuple(args, "(iii)ii", &axis.filter, &axis.in_size, &axis.out_size, &start, &stop) ||
        !on_axis(axis, start, stop))
        return NULL;
    resample_support(axis, start, stop, &low, &high);
    return Py_BuildValue("ii", low, high);
}

FUNCTION(resample) {
    Call call = {0};
    PyObject *source, *target;
    Plane in, out;
    Axis axis;
    int vertical, in_start, out_start, low, high;
    if (!PyArg_ParseTuple(args, "OOp(iii)ii", &source, &target, &vertical, &axis.filter,
                          &axis.in_size, &axis.out_size, &in_start, &out_start) ||
        !input(&call, source, &in) || !output(&call, target, &out) || !has_depth(&out, in.depth))
        return finish(&call);
    const long long in_stop = (long long)in_start + (vertical ? in.height : in.width);
    const long long out_stop = (long long)out_start + (vertical ? out.height : out.width);
    if (!on_axis(axis, out_start, out_stop)) return finish(&call);
    resample_support(axis, out_start, out_stop, &low, &high);
    bool done = true;
    if (require(in_start <= low && high <= in_stop, "the input does not cover the output") &&
        require(vertical ? in.width == out.width : in.height == out.height, "the other axis differs"))
        WITHOUT_GIL(done = resample(&in, &out, vertical, axis, in_start, out_start));
    if (!done) PyErr_NoMemory();
    return finish(&call);
}

FUNCTION(convert) {
    Call call = {0};
    PyObject *source, *target;
    Plane in, out;
    int conversion;
    if (PyArg_ParseTuple(args, "OOi", &source, &target, &conversion) &&
        require(conversion >= RGB_TO_GRAY && conversion <= HSV_TO_RGB, "unknown conversion") &&
        input(&call, source, &in) && output(&call, target, &out) && same_size(&in, &out) &&
        has_depth(&in, conversion == GRAY_TO_RGB ? 1 : 4) &&
        has_depth(&out, conversion == RGB_TO_GRAY ? 1 : 4))
        WITHOUT_GIL(convert(&in, &out, conversion));
    return finish(&call);
}

FUNCTION(blend) {
    Call call = {0};
    PyObject *first, *second, *target;
    Plane from, to, out;
    float alpha;
    if (PyArg_ParseTuple(args, "OOOf", &first, &second, &target, &alpha) && is_moderate(alpha) &&
        input(&call, first, &from) && input(&call, second, &to) && output(&call, target, &out) &&
        same_size(&from, &out) && same_size(&to, &out) && has_depth(&from, out.depth) &&
        has_depth(&to, out.depth))
        WITHOUT_GIL(blend(&from, &to, &out, alpha));
    return finish(&call);
}

FUNCTION(convolve) {
    Call call = {0};
    PyObject *source, *target;
    Plane in, out;
    float w[9], divisor, offset;
    bool valid = PyArg_ParseTuple(args, "OO(fffffffff)ff", &source, &target, w, w + 1, w + 2, w + 3,
                                  w + 4, w + 5, w + 6, w + 7, w + 8, &divisor, &offset);
    for (int i = 0; valid && i < 9; i++) valid = is_moderate(w[i] /= divisor);
    if (valid && is_moderate(offset) && input(&call, source, &in) && output(&call, target, &out) &&
        same_size(&in, &out) && has_depth(&in, 4) && has_depth(&out, 4))
        WITHOUT_GIL(convolve(&in, &out, w, offset));
    return finish(&call);
}

FUNCTION(affine) {
    Call call = {0};
    PyObject *source, *target;
    Plane in, out;
    double m[6];
    int filter;
    unsigned fill;
    if (PyArg_ParseTuple(args, "OO(dddddd)iI", &source, &target, m, m + 1, m + 2, m + 3, m + 4, m + 5,
                         &filter, &fill) &&
        require(filter == BILINEAR || filter == BICUBIC, "unknown filter") &&
        input(&call, source, &in) && output(&call, target, &out) && has_depth(&in, 4) &&
        has_depth(&out, 4))
        WITHOUT_GIL(affine(&in, &out, m, filter, fill));
    return finish(&call);
}

FUNCTION(copy) {
    Call call = {0};
    PyObject *source, *target;
    const Py_buffer *view;
    Plane in, out;
    if (PyArg_ParseTuple(args, "OO", &source, &target) &&
        (view = acquire_image(&call, source, PyBUF_STRIDES, &in)) && output(&call, target, &out) &&
        same_size(&in, &out) && has_depth(&out, in.depth))
        WITHOUT_GIL(gather(view->buf, view->strides[0], view->strides[1], &out));
    return finish(&call);
}

/* With a `row_step`, the source's rows are that many bytes apart, and it may go on after the last. */
FUNCTION(add_padding) {
    Call call = {0};
    PyObject *source, *target;
    const Py_buffer *view;
    Plane out;
    int row_step = 0;
    if (!PyArg_ParseTuple(args, "OO|i", &source, &target, &row_step) ||
        !(view = acquire(&call, source, PyBUF_SIMPLE)) || !output(&call, target, &out) ||
        !has_depth(&out, 4))
        return finish(&call);
    const ptrdiff_t row = 3 * out.width, step = row_step ? row_step : row;
    const ptrdiff_t needed = (out.height - 1) * step + row;
    if (require(step >= row && (row_step ? view->len >= needed : view->len == needed), "the sizes differ"))
        WITHOUT_GIL(add_padding(view->buf, step, &out));
    return finish(&call);
}

FUNCTION(to_bytes) {
    Call call = {0};
    PyObject *source, *bytes = NULL;
    Plane in;
    if (PyArg_ParseTuple(args, "O", &source) && input(&call, source, &in) &&
        (bytes = PyBytes_FromStringAndSize(NULL, values_in(&in))))
        WITHOUT_GIL(drop_padding(&in, (uint8_t *)PyBytes_AS_STRING(bytes)));
    Py_XDECREF(finish(&call));
    return bytes;
}

FUNCTION(drop_padding) {
    Call call = {0};
    PyObject *source;
    Plane in;
    Memory out;
    if (PyArg_ParseTuple(args, "OO&", &source, to_memory, &out) && input(&call, source, &in) &&
        require(out.size == values_in(&in), "the sizes differ"))
        WITHOUT_GIL(drop_padding(&in, out.data));
    return finish(&call);
}

FUNCTION(look_up) {
    Call call = {0};
    PyObject *source;
    Plane in;
    Memory table, out;
    int interleaved;
    if (PyArg_ParseTuple(args, "OO&O&p", &source, to_memory, &table, to_memory, &out, &interleaved) &&
        input(&call, source, &in) && holds_floats(table, in.depth == 4 ? 3 * 256 : 256) &&
        holds_floats(out, values_in(&in)))
        WITHOUT_GIL(look_up(&in, table.data, out.data, interleaved));
    return finish(&call);
}

FUNCTION(normalize) {
    Memory in, out;
    PyObject *means, *stds;
    int interleaved;
    if (!PyArg_ParseTuple(args, "O&O&O!O!p", to_memory, &in, to_memory, &out, &PyTuple_Type, &means,
                          &PyTuple_Type, &stds, &interleaved))
        return NULL;
    const Py_ssize_t channels = PyTuple_GET_SIZE(means);
    if (!require(channels == PyTuple_GET_SIZE(stds) &&
                     (interleaved ? channels == 3 : channels > 0 && channels <= MAX_CHANNELS),
                 "the number of channels is wrong"))
        return NULL;
    float mean[MAX_CHANNELS], std[MAX_CHANNELS];
    for (int c = 0; c < channels; c++) {
        mean[c] = (float)PyFloat_AsDouble(PyTuple_GET_ITEM(means, c));
        std[c] = (float)PyFloat_AsDouble(PyTuple_GET_ITEM(stds, c));
    }
    const size_t pixels = in.size / sizeof(float) / channels;
    if (PyErr_Occurred() || !holds_floats(in, pixels * channels) || !holds_floats(out, pixels * channels))
        return NULL;
    WITHOUT_GIL(normalize(in.data, out.data, pixels, channels, interleaved, mean, std));
    Py_RETURN_NONE;
}

FUNCTION(deinterleave) {
    Memory in, out;
    if (!PyArg_ParseTuple(args, "O&O&", to_memory, &in, to_memory, &out)) return NULL;
    const size_t pixels = in.size / sizeof(float) / 3;
    if (!holds_floats(in, 3 * pixels) || !holds_floats(out, 3 * pixels)) return NULL;
    WITHOUT_GIL(deinterleave(in.data, out.data, pixels));
    Py_RETURN_NONE;
}

FUNCTION(bind_libjpeg) {
    PyObject *path;
    int replaces_entropy;
    if (!PyArg_ParseTuple(args, "O&p", PyUnicode_FSConverter, &path, &replaces_entropy)) return NULL;
    const bool bound = jpeg_bind(PyBytes_AS_STRING(path), replaces_entropy);
    Py_DECREF(path);
    return PyBool_FromLong(bound);
}

FUNCTION(inspect_jpeg) {
    Py_buffer file;
    JpegInfo info;
    const char *refusal;
    if (!PyArg_ParseTuple(args, "y*", &file)) return NULL;
    WITHOUT_GIL(refusal = jpeg_inspect(file.buf, file.len, &info));
    PyBuffer_Release(&file);
    if (refusal) return PyUnicode_FromString(refusal);
    return Py_BuildValue("(ii)in", info.width, info.height, info.channels, (Py_ssize_t)info.length);
}

FUNCTION(decode_jpeg) {
    Call call = {0};
    PyObject *source, *target;
    const Py_buffer *file;
    Plane out;
    JpegRegion at = {.reduction = 1};
    bool done = false;
    if (PyArg_ParseTuple(args, "OOii|ip", &source, &target, &at.left, &at.top, &at.reduction,
                         &at.checks_end) &&
        require(at.left >= 0 && at.top >= 0, "the region is outside the image") &&
        require(at.reduction > 0 && 8 % at.reduction == 0, "the reduction is not 1, 2, 4 or 8") &&
        (file = acquire(&call, source, PyBUF_SIMPLE)) && output(&call, target, &out))
        WITHOUT_GIL(done = jpeg_decode(file->buf, file->len, &out, at));
    Py_XDECREF(finish(&call));
    return PyErr_Occurred() ? NULL : PyBool_FromLong(done);
}

static bool has_avx2(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
#else
    return false;
#endif
}

FUNCTION(allow_avx2) {
    int allowed;
    if (!PyArg_ParseTuple(args, "p", &allowed)) return NULL;
    return PyBool_FromLong(use_avx2 = allowed && has_avx2());
}

extern PyTypeObject lazy_attribute_type;

#define ENTRY(name) {#name, py_##name, METH_VARARGS, NULL}
static PyMethodDef functions[] = {
    ENTRY(support),      ENTRY(resample),     ENTRY(convert),     ENTRY(blend),
    ENTRY(convolve),     ENTRY(affine),       ENTRY(copy),        ENTRY(add_padding),
    ENTRY(to_bytes),     ENTRY(drop_padding), ENTRY(look_up),     ENTRY(normalize),
    ENTRY(deinterleave), ENTRY(bind_libjpeg), ENTRY(inspect_jpeg), ENTRY(decode_jpeg),
    ENTRY(allow_avx2),   {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "stoker.images._kernels", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__kernels(void) {
    use_avx2 = has_avx2();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &lazy_attribute_type) ||
                   PyModule_AddIntMacro(module, MAX_SIDE) ||
                   PyModule_AddIntMacro(module, RGB_TO_GRAY) || PyModule_AddIntMacro(module, GRAY_TO_RGB) ||
                   PyModule_AddIntMacro(module, RGB_TO_HSV) || PyModule_AddIntMacro(module, HSV_TO_RGB)))
        Py_CLEAR(module);
    return module;
}
