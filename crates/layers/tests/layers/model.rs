//! A disk behaves as a plain array of bytes.

use std::io::{self, Cursor};
use std::ops::Range;

use aenv_layers::{Codec, Merged, PAGE, Stack, export_layer};
use proptest::prelude::*;

use crate::{disk, identity, noise, read, seal, seeded, stack};

/// It ends inside a sector.
const SIZE: usize = 24 * PAGE + 700;

#[derive(Clone, Debug)]
enum Step {
    Write(Range<usize>, u64),
    Zero(Range<usize>),
    /// Each page stays as it is, becomes zero or changes, by two bits of the number.
    Record(Range<usize>, u64),
    Read(Range<usize>),
    Seal,
    FailToSeal,
    Reopen,
}

fn range() -> impl Strategy<Value = Range<usize>> {
    (prop::sample::select(&[1, 512, PAGE]), 0..SIZE, 0..8 * PAGE).prop_map(|(unit, at, length)| {
        let start = at / unit * unit;
        start..SIZE.min(start + length / unit * unit)
    })
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => (range(), any::<u64>()).prop_map(|(range, seed)| Step::Write(range, seed)),
        4 => range().prop_map(Step::Zero),
        4 => (range(), any::<u64>()).prop_map(|(range, seed)| Step::Record(range, seed)),
        2 => range().prop_map(Step::Read),
        2 => Just(Step::Seal),
        1 => Just(Step::FailToSeal),
        1 => Just(Step::Reopen),
    ]
}

/// The layers, and what they should read as.
fn play(steps: Vec<Step>) -> (Vec<Vec<u8>>, Vec<u8>) {
    let (mut model, mut blobs) = (vec![0; SIZE], Vec::new());
    let mut real = disk(Stack::default(), SIZE);
    for step in steps {
        let mut checked = 0..SIZE;
        match step {
            Step::Write(range, seed) => {
                model[range.clone()].copy_from_slice(&noise(seed, range.len()));
                real.write_at(&model[range.clone()], range.start as u64).unwrap();
            }
            Step::Zero(range) => {
                real.zero(range.start as u64, range.len() as u64).unwrap();
                model[range].fill(0);
            }
            Step::Record(range, seed) => {
                for (index, page) in model[range.clone()].chunks_mut(PAGE).enumerate() {
                    match seed >> (2 * index) & 3 {
                        0 => page.fill(0),
                        1 => page.copy_from_slice(&noise(seed ^ index as u64, page.len())),
                        _ => {}
                    }
                }
                let split = range.start + range.len() / (2 * PAGE) * PAGE;
                let runs = [range.start..split, split..range.end];
                real.record(&runs.map(|run| (run.start as u64, &model[run]))).unwrap();
            }
            Step::Read(range) => checked = range,
            Step::Seal => blobs.extend(seal(&real)),
            Step::FailToSeal => {
                let sealed = real.seal(identity(), |_| Err::<Vec<u8>, _>(io::Error::other("no")));
                assert!(!matches!(sealed, Ok(Some(_))));
            }
            Step::Reopen => {
                blobs.extend(seal(&real));
                real = disk(stack(&blobs), SIZE);
            }
        }
        let mut bytes = vec![0xEE; checked.len()];
        real.read_at(&mut bytes, checked.start as u64).unwrap();
        assert!(bytes == model[checked]);
    }
    blobs.extend(seal(&real));
    (blobs, model)
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_history_reads_as_the_model(steps in prop::collection::vec(step(), 0..60)) {
        let (blobs, model) = play(steps);
        prop_assert!(read(&stack(&blobs), 0, SIZE) == model);
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn exported_layers_and_stacks_read_as_the_model(
        steps in prop::collection::vec(step(), 0..40),
        codec in prop::sample::select(&[Codec::Lz4, Codec::Zstd]),
    ) {
        let (blobs, model) = play(steps);
        let original = stack(&blobs);
        let each = original.layers().iter().map(|layer| {
            let mut out = Cursor::new(Vec::new());
            export_layer(layer, identity(), codec, &mut out).unwrap();
            out.into_inner()
        });
        prop_assert!(read(&stack(&each.collect::<Vec<_>>()), 0, SIZE) == model);

        let mut whole = Cursor::new(Vec::new());
        Merged::new(&original, true, 0).export(identity(), codec, &mut whole).unwrap();
        let whole = stack(&[whole.into_inner()]);
        prop_assert_eq!(whole.size(), original.size());
        prop_assert!(read(&whole, 0, SIZE) == model);
    }
}
