//! Files of any size decode to the frames that they were made from.

use mp4_atom::{Any, Codec, Decode, StszSamples};
use openh264::decoder::Decoder;
use openh264::formats::YUVSource;
use pipeline_stage::protocol::Frames;
use pipeline_video::encode;

fn frames(count: usize, width: usize, height: usize, value: impl Fn(usize) -> u8) -> Frames {
    let pixels = (0..3 * count * width * height).map(value).collect();
    Frames { count, width, height, fps: 16.0, pixels }
}

fn noise(index: usize) -> u8 {
    let mixed = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56) as u8
}

/// Each frame's size, and the brightness of its last pixel.
fn play(mut file: &[u8]) -> Vec<((usize, usize), u8)> {
    let whole = file;
    let [Any::Ftyp(_), Any::Moov(movie), Any::Mdat(_)] =
        [(); 3].map(|()| Any::decode(&mut file).unwrap())
    else {
        panic!("the index must come before the samples");
    };
    let table = &movie.trak[0].mdia.minf.stbl;
    let (Codec::Avc1(codec), StszSamples::Different { sizes }) =
        (&table.stsd.codecs[0], &table.stsz.samples)
    else {
        panic!("it is not H.264");
    };
    let mut decoder = Decoder::new().unwrap();
    let started = |unit: &[u8]| [&[0, 0, 0, 1], unit].concat();
    for unit in [&codec.avcc.sequence_parameter_sets[0], &codec.avcc.picture_parameter_sets[0]] {
        decoder.decode(&started(unit)).unwrap();
    }
    let mut rest = &whole[table.stco.as_ref().unwrap().entries[0] as usize..];
    let frame = |&size: &u32| {
        let unit = started(&rest.split_off(..size as usize).unwrap()[4..]);
        let picture = decoder.decode(&unit).unwrap().unwrap();
        let (width, height) = picture.dimensions();
        ((width, height), picture.y()[(height - 1) * picture.strides().0 + width - 1])
    };
    sizes.iter().map(frame).collect()
}

#[test]
fn every_frame_comes_back_in_order_whatever_the_size() {
    for seed in 0..40 {
        let draw = |which: usize, most: usize| 1 + usize::from(noise(3 * seed + which)) % most;
        let (count, width, height) = (1 + draw(0, 40), draw(1, 70), draw(2, 40));
        let grey = |frame: usize| (frame * 53 % 256) as u8;
        let file = encode(&frames(count, width, height, |at| grey(at / (3 * width * height))));
        let (file, padded) = (file.unwrap(), |side: usize| (side + side % 2).max(16));
        let size = (padded(width), padded(height));
        assert_eq!(file.warning.is_some(), size != (width, height));
        let played = play(&file.bytes);
        assert_eq!(played.len(), count);
        for (frame, (played_size, luma)) in played.into_iter().enumerate() {
            let expected = 16.0 + f64::from(grey(frame)) * 219.0 / 255.0;
            assert_eq!(played_size, size);
            // A block that the edge cuts rings a little. One frame is 45 from the next.
            let error = f64::from(luma) - expected;
            assert!(
                error.abs() < 15.0,
                "frame {frame} of {width}x{height}x{count} is off by {error}"
            );
        }
    }
}

#[test]
fn the_harshest_noise_loses_no_frame_and_threads_change_no_byte() {
    let video = frames(21, 160, 96, |at| (noise(at) & 1) * 255);
    let [one, many] = [1, 5].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| encode(&video)).unwrap().bytes
    });
    assert!(one == many && play(&one).len() == 21);
}

#[test]
fn a_picture_is_exact() {
    for (width, height) in [(1, 1), (33, 7), (5000, 2)] {
        let picture = frames(1, width, height, noise);
        let read = lodepng::decode24(encode(&picture).unwrap().bytes).unwrap();
        assert_eq!((read.width, read.height), (width, height));
        assert!(read.buffer.iter().flat_map(|it| [it.r, it.g, it.b]).eq(picture.pixels));
    }
}

#[test]
fn frames_past_a_limit_are_refused() {
    let at = |fps| Frames { fps, ..frames(2, 16, 16, noise) };
    let short = Frames { count: 3, ..at(16.0) };
    for frames in
        [frames(2, 3842, 2, noise), frames(0, 16, 16, noise), short, at(0.0), at(f64::NAN)]
    {
        assert!(encode(&frames).is_err());
    }
}
