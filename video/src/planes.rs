//! One RGB frame as 4:2:0 planes: BT.709, in limited range.

use openh264::formats::YUVSlices;
use yuv::{
    YuvChromaSubsampling, YuvConversionMode, YuvError, YuvPlanarImageMut, YuvRange,
    YuvStandardMatrix,
};

const MIN_SIDE: usize = 16;

/// The nearest side that the encoder takes.
pub(crate) fn padded(side: usize) -> usize {
    side.next_multiple_of(2).max(MIN_SIDE)
}

pub(crate) struct Planes {
    /// Of the RGB frames.
    width: usize,
    height: usize,
    image: YuvPlanarImageMut<'static, u8>,
}

impl Planes {
    pub(crate) fn new(width: usize, height: usize) -> Self {
        let [across, down] = [width, height].map(|side| padded(side) as u32);
        let image = YuvPlanarImageMut::alloc(across, down, YuvChromaSubsampling::Yuv420);
        Self { width, height, image }
    }

    pub(crate) fn convert(&mut self, rgb: &[u8]) -> Result<YUVSlices<'_>, YuvError> {
        let (width, height) = (padded(self.width), padded(self.height));
        let grown = ((width, height) != (self.width, self.height)).then(|| self.grown(rgb));
        yuv::rgb_to_yuv420(
            &mut self.image,
            grown.as_deref().unwrap_or(rgb),
            3 * width as u32,
            YuvRange::Limited,
            YuvStandardMatrix::Bt709,
            YuvConversionMode::Balanced,
        )?;
        let YuvPlanarImageMut { y_plane, u_plane, v_plane, .. } = &self.image;
        let planes = (y_plane.borrow(), u_plane.borrow(), v_plane.borrow());
        Ok(YUVSlices::new(planes, (width, height), (width, width / 2, width / 2)))
    }

    /// With the last column and the last row repeated.
    fn grown(&self, rgb: &[u8]) -> Vec<u8> {
        let (mut grown, row_bytes) = (Vec::new(), 3 * self.width);
        for y in 0..padded(self.height) {
            let row = &rgb[y.min(self.height - 1) * row_bytes..][..row_bytes];
            grown.extend_from_slice(row);
            grown.extend(row[row_bytes - 3..].repeat(padded(self.width) - self.width));
        }
        grown
    }
}
