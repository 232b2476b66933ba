//! Quantizing activations apart from any layer.

use nibble_moe::{BlockFormat, DType, Device, ScaleLayout, Tensor};
use pyo3::{prelude::*, types::PyTuple};

use crate::{
    exception, named,
    torch::{self, Place},
};

#[pyclass(frozen, weakref, module = "nibble_moe._native")]
pub(crate) struct Quantizer {
    quantizer: nibble_moe::Quantizer,
    format: BlockFormat,
    layout: ScaleLayout,
    place: Place,
}

#[pymethods]
impl Quantizer {
    #[new]
    fn new(
        format: &str,
        layout: &str,
        encode_scale: Option<f32>,
        device: &Bound<PyAny>,
    ) -> PyResult<Self> {
        use BlockFormat::*;
        let format =
            named("format", format, &[("nvfp4", NvFp4), ("mxfp8", MxFp8), ("mxfp4", MxFp4)])?;
        let (layout, place) = (scale_layout(layout)?, Place::new("device", device)?);
        let on = |device: &Device| {
            let quantizer = nibble_moe::Quantizer::new(format, device)?.scale_layout(layout);
            Ok(encode_scale.into_iter().fold(quantizer, nibble_moe::Quantizer::encode_scale))
        };
        let quantizer = device.py().detach(|| {
            // Only a call checks `encode_scale`, so make one with no tokens before compiling.
            let cpu = Device::cpu();
            on(&cpu)?.run(&Tensor::zeros(&cpu, DType::Bf16, &[0, format.block()])?)?;
            on(&place.device)
        });
        Ok(Self { quantizer: quantizer.map_err(exception)?, format, layout, place })
    }

    /// Its device, the types of the codes and the scales, the values per byte and per scale, and the
    /// rows and columns of a tile of scales.
    fn describe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let (format, block, [rows, columns]) =
            (self.format, self.format.block(), self.layout.shape(1, 1));
        let dtypes =
            (torch::dtype(py, format.code_dtype())?, torch::dtype(py, format.scale_dtype())?);
        let granules = (block / format.code_bytes(block), block, rows, columns);
        (&self.place.torch_device, dtypes, granules).into_pyobject(py)
    }

    /// Queues the quantization on torch's current stream.
    fn run(&self, x: &Bound<PyAny>, codes: &Bound<PyAny>, scales: &Bound<PyAny>) -> PyResult<()> {
        let (py, codes) = (x.py(), torch::codes("codes", codes, self.format)?);
        // SAFETY: the arguments are held until the launch on torch's stream.
        let borrow = |name, value| unsafe { self.place.shaped(name, value, |shape| shape) };
        let x = borrow("x", x)?;
        let (mut codes, mut scales) = (borrow("codes", &codes)?, borrow("scales", scales)?);
        let stream = self.place.stream(py)?;
        py.detach(|| self.quantizer.launch(&x, &mut codes, &mut scales, &stream)).map_err(exception)
    }
}

pub(crate) fn scale_layout(name: &str) -> PyResult<ScaleLayout> {
    use ScaleLayout::*;
    let layouts = [("linear", Linear), ("128x4", Swizzled128x4), ("8x4", Swizzled8x4)];
    named("scale_layout", name, &layouts)
}
