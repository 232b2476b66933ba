//! Torch's tensors, devices and streams. Every call of a layer comes through here, so each asks
//! torch as little as it can.

use std::iter::zip;

use nibble_moe::{BlockFormat, DType, Device, Stream, Tensor};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{IntoPyDict, PyDict, PyTuple},
};

use crate::exception;

const DTYPES: [(&str, DType); 10] = [
    ("bfloat16", DType::Bf16),
    ("float32", DType::F32),
    ("int32", DType::I32),
    ("int64", DType::I64),
    ("float16", DType::F16),
    ("uint8", DType::U8),
    ("int8", DType::I8),
    ("float8_e4m3fn", DType::F8E4M3),
    ("float8_e5m2", DType::F8E5M2),
    ("float8_e8m0fnu", DType::F8E8M0),
];

struct Torch {
    module: Py<PyModule>,
    tensor: Py<PyAny>,
    strided: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, DType)>,
    /// Torch 2.7 has no such type.
    packed_fp4: Option<Py<PyAny>>,
}

impl Torch {
    fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let module = py.import("torch")?;
            let item = |name| module.getattr(name).map(Bound::unbind);
            Ok(Self {
                tensor: item("Tensor")?,
                strided: item("strided")?,
                packed_fp4: item("float4_e2m1fn_x2").ok(),
                dtypes: DTYPES.iter().filter_map(|it| Some((item(it.0).ok()?, it.1))).collect(),
                module: module.unbind(),
            })
        })
    }

    /// The torch type of what must be a dense tensor.
    fn type_of<'py>(&self, name: &str, value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = value.py();
        if !value.is_instance(self.tensor.bind(py))? {
            let found = value.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "`{name}` must be a torch.Tensor, not {found}"
            )));
        }
        let layout = value.getattr(intern!(py, "layout"))?;
        if !layout.is(&self.strided) {
            return Err(PyTypeError::new_err(format!(
                "`{name}` is {layout}, but must be a dense tensor"
            )));
        }
        value.getattr(intern!(py, "dtype"))
    }

    /// The runtime's type for what must be a dense tensor.
    fn own_type_of(&self, name: &str, value: &Bound<PyAny>) -> PyResult<DType> {
        let found = self.type_of(name, value)?;
        let known = self.dtypes.iter().find(|(known, _)| found.is(known));
        known.map(|it| it.1).ok_or_else(|| {
            PyTypeError::new_err(format!("`{name}` is {found}, which nibble-moe does not take"))
        })
    }
}

/// Torch's name for a type.
pub(crate) fn dtype<'py>(py: Python<'py>, dtype: DType) -> PyResult<&'py Bound<'py, PyAny>> {
    let found = Torch::get(py)?.dtypes.iter().find(|it| it.1 == dtype);
    let missing = || PyTypeError::new_err(format!("this torch has no type for {dtype}"));
    Ok(found.ok_or_else(missing)?.0.bind(py))
}

/// The bytes of a tensor of torch's packed FP4, if it is one. Only E2M1 codes may have that type.
fn bytes_of_fp4<'py>(name: &str, value: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (py, torch) = (value.py(), Torch::get(value.py())?);
    let found = torch.type_of(name, value)?;
    let is_fp4 = torch.packed_fp4.as_ref().is_some_and(|fp4| found.is(fp4));
    is_fp4.then(|| value.call_method1(intern!(py, "view"), (dtype(py, DType::U8)?,))).transpose()
}

/// Codes of this format, in a type that the runtime has.
pub(crate) fn codes<'py>(
    name: &str,
    value: &Bound<'py, PyAny>,
    format: BlockFormat,
) -> PyResult<Bound<'py, PyAny>> {
    let bytes = if format.code_dtype() == DType::U8 { bytes_of_fp4(name, value)? } else { None };
    Ok(bytes.unwrap_or_else(|| value.clone()))
}

fn shape(tensor: &Bound<PyAny>) -> PyResult<Vec<usize>> {
    let shape = tensor.getattr(intern!(tensor.py(), "shape"))?.cast_into::<PyTuple>()?;
    shape.iter_borrowed().map(|size| size.extract()).collect()
}

/// A device, as torch and the runtime know it.
pub(crate) struct Place {
    pub device: Device,
    pub torch_device: Py<PyAny>,
    gpu: Option<Gpu>,
    /// Makes a tensor on the current device, without torch's dispatcher.
    empty_strided: Py<PyAny>,
}

/// Torch's public functions take microseconds each. These are what Inductor's own code calls.
struct Gpu {
    ordinal: usize,
    current_stream_of: Py<PyAny>,
    current_device: Py<PyAny>,
}

impl Place {
    /// From a `torch.device`. One that is just "cuda" is the current GPU.
    pub fn new(name: &str, torch_device: &Bound<PyAny>) -> PyResult<Self> {
        let torch = Torch::get(torch_device.py())?.module.bind(torch_device.py());
        let native = torch.getattr("_C")?;
        let (mut device, mut gpu) = (Device::cpu(), None);
        let torch_device = match &*torch_device.getattr("type")?.extract::<String>()? {
            "cpu" => torch.call_method1("device", ("cpu",))?,
            "cuda" => {
                let current = torch.getattr("cuda")?.call_method0("current_device")?;
                let index: Option<usize> = torch_device.getattr("index")?.extract()?;
                let ordinal = index.unwrap_or(current.extract()?);
                gpu = Some(Gpu {
                    ordinal,
                    current_stream_of: native.getattr("_cuda_getCurrentRawStream")?.unbind(),
                    current_device: native.getattr("_cuda_getDevice")?.unbind(),
                });
                device = Device::cuda(ordinal).map_err(exception)?;
                torch.call_method1("device", ("cuda", ordinal))?
            }
            _ => {
                return Err(PyValueError::new_err(format!(
                    "`{name}` must be on the CPU or a CUDA device, not on {torch_device}"
                )));
            }
        };
        let maker = if gpu.is_some() { "_empty_strided_cuda" } else { "_empty_strided_cpu" };
        let empty_strided = native.getattr("_dynamo")?.getattr("guards")?.getattr(maker)?.unbind();
        Ok(Self { device, torch_device: torch_device.unbind(), gpu, empty_strided })
    }

    /// Torch's current stream here.
    pub fn stream(&self, py: Python) -> PyResult<Stream> {
        let handle = match &self.gpu {
            Some(gpu) => gpu.current_stream_of.bind(py).call1((gpu.ordinal,))?.extract()?,
            None => 0,
        };
        // SAFETY: torch uses the primary context, and never destroys its streams. Its users order
        // them and keep what their graphs use, as for torch's own operators.
        Ok(unsafe { Stream::from_raw(&self.device, handle) })
    }

    /// A tensor from torch's allocator, which gives each stream and each graph memory of its own,
    /// and a borrow of it in the shape `seen_as`.
    ///
    /// # Safety
    /// As for [`Self::shaped`], and the two shapes have as many elements.
    pub unsafe fn empty<'py>(
        &self,
        py: Python<'py>,
        of_type: DType,
        shape: &[usize],
        seen_as: &[usize],
    ) -> PyResult<(Bound<'py, PyAny>, Tensor)> {
        let (sizes, torch_type) = (PyTuple::new(py, shape)?, dtype(py, of_type)?);
        let made = if let Some(gpu) = &self.gpu
            && gpu.current_device.bind(py).call0()?.extract::<usize>()? != gpu.ordinal
        {
            let options = [("dtype", torch_type), ("device", self.torch_device.bind(py))];
            let torch = Torch::get(py)?.module.bind(py);
            torch.call_method("empty", (sizes,), Some(&options.into_py_dict(py)?))?
        } else {
            let stride =
                |axis: usize| shape[axis + 1..].iter().map(|&it| it.max(1)).product::<usize>();
            let strides = PyTuple::new(py, (0..shape.len()).map(stride))?;
            self.empty_strided.bind(py).call1((sizes, strides, torch_type))?
        };
        let address = made.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let width = seen_as.last().copied().unwrap_or(1);
        // SAFETY: by the caller's terms.
        let borrow = unsafe { Tensor::from_raw(&self.device, address, of_type, seen_as, width) };
        Ok((made, borrow.map_err(exception)?))
    }

    /// Borrows a tensor of this device, in the shape that `reshape` makes of its own.
    ///
    /// # Safety
    /// `reshape` keeps the width and the number of rows. The caller holds `value` for as long as the
    /// result, and queues work on it only on torch's current stream, since the allocator hands freed
    /// memory on to later work of that stream.
    pub unsafe fn shaped(
        &self,
        name: &str,
        value: &Bound<PyAny>,
        reshape: impl FnOnce(Vec<usize>) -> Vec<usize>,
    ) -> PyResult<Tensor> {
        let py = value.py();
        let of_type = Torch::get(py)?.own_type_of(name, value)?;
        let (device, wanted) = (value.getattr(intern!(py, "device"))?, &self.torch_device);
        if !device.eq(wanted)? {
            return Err(PyValueError::new_err(format!(
                "`{name}` is on {device}, but must be on {wanted}"
            )));
        }
        let given = shape(value)?;
        let row_stride = row_stride(name, value, &given)?;
        if value.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Err(PyValueError::new_err(format!(
                "`{name}` is a negated view, whose memory lacks the sign; call .resolve_neg() on it"
            )));
        }
        let (&width, leading) = given.split_last().unwrap_or((&1, &[]));
        let rows = leading.iter().product::<usize>();
        let span = if rows == 0 || width == 0 { 0 } else { (rows - 1) * row_stride + width };
        let address = stored_address(name, value, of_type.size(), span)?;
        // SAFETY: the tensor is of this device and type, and its storage has these rows.
        unsafe { Tensor::from_raw(&self.device, address, of_type, &reshape(given), row_stride) }
            .map_err(|error| PyValueError::new_err(format!("`{name}`: {error}")))
    }
}

/// Torch tensors on the CPU with copies of these, by name.
pub(crate) fn copies<'py>(
    py: Python<'py>,
    tensors: impl IntoIterator<Item = (String, Tensor)>,
) -> PyResult<Bound<'py, PyDict>> {
    let cpu = Torch::get(py)?.module.bind(py).call_method1("device", ("cpu",))?;
    let (place, copies) = (Place::new("device", &cpu)?, PyDict::new(py));
    for (name, source) in tensors {
        let shape = source.shape();
        // SAFETY: nothing else has the new tensor until the copy is complete.
        let (copy, mut target) = unsafe { place.empty(py, source.dtype(), shape, shape) }?;
        py.detach(|| target.copy_from(&source)).map_err(exception)?;
        copies.set_item(name, copy)?;
    }
    Ok(copies)
}

/// For a tensor that one of torch's own operations will touch, since those crash on freed storage.
#[pyfunction]
pub(crate) fn check_storage(name: &str, tensor: &Bound<PyAny>) -> PyResult<()> {
    let size = tensor.call_method0("element_size")?.extract()?;
    let strides: Vec<usize> = tensor.call_method0("stride")?.extract()?;
    let steps =
        zip(shape(tensor)?, strides).map(|(size, stride)| Some(size.checked_sub(1)? * stride));
    // The elements from its first to its last, whatever its strides.
    let span = steps.sum::<Option<usize>>().map_or(0, |last| last + 1);
    stored_address(name, tensor, size, span).map(drop)
}

/// The address of a tensor that spans so many elements of this size. Torch lets a storage be freed
/// or shrunk under its views, as FSDP does, and a subclass that wraps others has one with no memory.
pub(crate) fn stored_address(
    name: &str,
    tensor: &Bound<PyAny>,
    size: usize,
    span: usize,
) -> PyResult<u64> {
    let py = tensor.py();
    let address: u64 = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let bytes: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
    let held = if address > (offset * size) as u64 { bytes } else { 0 };
    let needed = (offset + span) * size;
    if span > 0 && needed > held {
        return Err(PyValueError::new_err(format!(
            "`{name}` needs {needed} bytes of storage, but has {held}; pass a tensor whose memory \
             has not been freed"
        )));
    }
    Ok(address)
}

/// The one distance between a tensor's rows, over all its leading axes.
fn row_stride(name: &str, tensor: &Bound<PyAny>, shape: &[usize]) -> PyResult<usize> {
    let py = tensor.py();
    let Some((&width, leading)) = shape.split_last() else { return Ok(1) };
    if tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()? {
        return Ok(width);
    }
    let given = tensor.call_method0(intern!(py, "stride"))?;
    let strides: Vec<usize> = given.extract()?;
    let axes: Vec<_> = leading.iter().zip(&strides).filter(|&(&size, _)| size > 1).collect();
    let is_even = axes.windows(2).all(|pair| *pair[0].1 == pair[1].0 * pair[1].1);
    if !is_even || (width > 1 && strides[leading.len()] != 1) {
        return Err(PyValueError::new_err(format!(
            "`{name}` has strides {given}, but its rows must be contiguous and evenly spaced; call \
             .contiguous() on it"
        )));
    }
    Ok(axes.last().map_or(width, |&(_, &stride)| stride))
}

/// Named tensors on any device, borrowed to be packed.
pub(crate) struct Borrowed<'py> {
    pub tensors: Vec<(String, Tensor)>,
    /// Those that were packed FP4, and are now bytes.
    pub fp4_names: Vec<String>,
    _held: Vec<Bound<'py, PyAny>>,
}

impl<'py> Borrowed<'py> {
    /// # Safety
    /// No clone of a tensor outlives the result, and what reads one first waits for the device, on
    /// which torch may still be filling it.
    pub unsafe fn new(given: &Bound<'py, PyDict>) -> PyResult<Self> {
        let torch = Torch::get(given.py())?;
        let (mut tensors, mut fp4_names, mut held) = (Vec::new(), Vec::new(), Vec::new());
        for (name, value) in given {
            let Ok(name) = name.extract::<String>() else {
                let text = format!("`tensors` has the key {name:?}, but its keys must be names");
                return Err(PyTypeError::new_err(text));
            };
            let bytes = bytes_of_fp4(&name, &value)?.inspect(|_| fp4_names.push(name.clone()));
            let value = bytes.unwrap_or(value);
            torch.own_type_of(&name, &value)?;
            let place = Place::new(&name, &value.getattr("device")?)?;
            // Torch itself would read it to make it dense.
            check_storage(&name, &value)?;
            let dense = value.call_method0("resolve_neg")?.call_method0("contiguous")?;
            // SAFETY: it is held beside its borrow, and read only after a wait.
            let tensor = unsafe { place.shaped(&name, &dense, |shape| shape) }?;
            tensors.push((name, tensor));
            held.push(dense);
        }
        Ok(Self { tensors, fp4_names, _held: held })
    }
}
