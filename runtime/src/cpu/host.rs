use bytes::Bytes;
use nibble_moe_codegen::DType;

/// A dense tensor in host memory, at any alignment.
#[derive(Clone)]
pub(crate) struct HostTensor {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    /// One piece, or one per index of the first axis.
    pub(crate) pieces: Vec<Bytes>,
}

impl HostTensor {
    /// The bytes at one index of the first axis.
    pub(crate) fn outer(&self, index: usize) -> &[u8] {
        let size = self.shape[1..].iter().product::<usize>() * self.dtype.size();
        match self.pieces.as_slice() {
            [whole] => &whole[index * size..][..size],
            pieces => &pieces[index],
        }
    }

    /// All the elements of an F32 tensor.
    pub(super) fn floats(&self) -> Vec<f32> {
        let elements = self.pieces.iter().flat_map(|piece| piece.as_chunks().0);
        elements.map(|&bytes| f32::from_le_bytes(bytes)).collect()
    }
}
