/* LazyAttribute(name, kind, resolve): an attribute that lives in the instance's __dict__ as any
 * other, except that reading a value of type `kind` gives resolve(instance). A Python property
 * would slow down every Pillow call in the process. */
#include <Python.h>

typedef struct {
    PyObject_HEAD
    PyObject *name, *kind, *resolve;
} LazyAttribute;

static PyObject *lazy_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *name, *kind, *resolve;
    if (!PyArg_ParseTuple(args, "UO!O", &name, &PyType_Type, &kind, &resolve)) return NULL;
    LazyAttribute *self = (LazyAttribute *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    /* Never released: the attribute stays on its class for the life of the process. */
    self->name = Py_NewRef(name);
    self->kind = Py_NewRef(kind);
    self->resolve = Py_NewRef(resolve);
    return (PyObject *)self;
}

static PyObject *lazy_get(LazyAttribute *self, PyObject *instance, PyObject *Py_UNUSED(owner)) {
    if (!instance) return Py_NewRef(self);
    PyObject *fields = PyObject_GenericGetDict(instance, NULL);
    if (!fields) return NULL;
    PyObject *value = Py_XNewRef(PyDict_GetItemWithError(fields, self->name));
    Py_DECREF(fields);
    if (!value) {
        if (!PyErr_Occurred())
            PyErr_Format(PyExc_AttributeError, "'%s' object has no attribute '%U'",
                         Py_TYPE(instance)->tp_name, self->name);
        return NULL;
    }
    if ((PyObject *)Py_TYPE(value) != self->kind) return value;
    Py_DECREF(value);
    return PyObject_CallOneArg(self->resolve, instance);
}

static int lazy_set(LazyAttribute *self, PyObject *instance, PyObject *value) {
    PyObject *fields = PyObject_GenericGetDict(instance, NULL);
    if (!fields) return -1;
    const int status = value ? PyDict_SetItem(fields, self->name, value)
                             : PyDict_DelItem(fields, self->name);
    Py_DECREF(fields);
    if (status < 0 && PyErr_ExceptionMatches(PyExc_KeyError))
        PyErr_SetObject(PyExc_AttributeError, self->name);
    return status;
}

PyTypeObject lazy_attribute_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "stoker.images._kernels.LazyAttribute",
    .tp_basicsize = sizeof(LazyAttribute),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = lazy_new,
    .tp_descr_get = (descrgetfunc)lazy_get,
    .tp_descr_set = (descrsetfunc)lazy_set,
};
