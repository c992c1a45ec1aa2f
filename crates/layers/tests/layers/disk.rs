//! What the top stores, and how it stands up to threads.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use aenv_layers::{Disk, Extent, Layer, PAGE, Sector, Stack};

use crate::{IndexOnly, disk, noise, read, seal, stack};

const SIZE: usize = 1 << 20;

fn extents(blob: Vec<u8>) -> Vec<Extent> {
    Layer::open(blob).unwrap().extents().to_vec()
}

/// The length of the top's file, and the bytes that it takes on the host.
fn top_size(disk: &Disk<File>) -> (u64, u64) {
    let mut size = (0, 0);
    disk.with_top_file(|file| size = file.metadata().map(|m| (m.len(), m.blocks() * 512)).unwrap());
    size
}

#[test]
fn a_top_with_nothing_to_say_has_no_file_and_makes_no_layer() {
    let disk = disk(Stack::default(), SIZE);
    disk.zero(0, SIZE as u64).unwrap();
    disk.record(&[(0, &[0; PAGE])]).unwrap();
    disk.with_top_file(|_| panic!("the top has a file"));
    assert_eq!(seal(&disk), None);
}

#[test]
fn overwriting_and_discarding_do_not_grow_the_top() {
    let disk = disk(Stack::default(), SIZE);
    disk.write_at(&noise(1, SIZE / 4), 0).unwrap();
    disk.write_at(&[1; PAGE], (SIZE - PAGE) as u64).unwrap();
    let (length, used) = top_size(&disk);
    disk.write_at(&noise(2, SIZE / 4), 0).unwrap();
    disk.zero(0, SIZE as u64 / 4).unwrap();
    assert!(top_size(&disk).1 < used / 2);
    disk.write_at(&noise(3, SIZE / 4), SIZE as u64 / 2).unwrap();
    assert_eq!(top_size(&disk).0, length);
}

#[test]
fn data_keeps_its_place_within_a_page() {
    let disk = disk(Stack::default(), SIZE);
    for (offset, length) in [(512, 512), (65536, 4096), (9216, 1536), (131_072, 8192)] {
        disk.write_at(&noise(offset, length), offset).unwrap();
    }
    let extents = extents(seal(&disk).unwrap());
    assert_eq!(extents.len(), 4);
    assert!(extents.iter().all(|extent| extent.data.unwrap().0 % 8 == extent.start.0 % 8));
}

#[test]
fn recording_stores_only_news_and_never_reads_the_original_layers() {
    let base = disk(Stack::default(), SIZE);
    base.write_at(&noise(1, 4 * PAGE), 0).unwrap();
    let base = Arc::new(Layer::open(IndexOnly(seal(&base).unwrap())).unwrap());
    let recorder = disk(Stack::default().with(base), SIZE);
    assert!(recorder.read_at(&mut [0; 512], 0).is_err());
    let shape = |blob| -> Vec<_> {
        extents(blob).iter().map(|e| (e.start.0 / 8, e.end.0 / 8, e.data.is_some())).collect()
    };

    let mut memory = [noise(2, 3 * PAGE), vec![0; 3 * PAGE]].concat();
    recorder.record(&[(0, &memory)]).unwrap();
    assert_eq!(shape(seal(&recorder).unwrap()), [(0, 3, true), (3, 4, false)]);

    recorder.record(&[(0, &memory)]).unwrap();
    assert_eq!(seal(&recorder), None);

    memory[2 * PAGE - 1] ^= 1;
    recorder.record(&[(0, &memory)]).unwrap();
    assert_eq!(shape(seal(&recorder).unwrap()), [(1, 2, true)]);
}

#[test]
fn a_stack_may_be_deeper_than_255_layers() {
    let disk = disk(Stack::default(), SIZE);
    let model = noise(1, 300 * 512);
    let sectors = model.chunks(512).zip(0..);
    let blobs = sectors.map(|(bytes, sector)| {
        disk.write_at(bytes, Sector(sector).offset()).unwrap();
        seal(&disk).unwrap()
    });
    assert!(read(&stack(&blobs.collect::<Vec<_>>()), 0, model.len()) == model);
}

#[test]
fn nothing_past_the_end_can_be_touched() {
    let disk = disk(Stack::default(), SIZE);
    for offset in [SIZE as u64 - 1, u64::MAX] {
        assert!(disk.read_at(&mut [0; 2], offset).is_err());
        assert!(disk.write_at(&[1; 2], offset).is_err());
        assert!(disk.zero(offset, 2).is_err());
        assert!(disk.record(&[(offset, &[1; 2])]).is_err());
    }
}

#[test]
fn threads_that_share_sectors_and_freed_space_never_see_each_others_bytes() {
    /// Neighbouring regions share a sector.
    const REGION: usize = 2 * PAGE + 100;
    let disk = disk(Stack::default(), SIZE);
    let region = |owner: u8| {
        let mut bytes = [0xEE; REGION];
        disk.read_at(&mut bytes, u64::from(owner) * REGION as u64).unwrap();
        bytes
    };
    let work = |owner: u8| {
        let (offset, next) = (u64::from(owner) * REGION as u64, (owner + 1) % 4);
        for round in 0..1000 {
            disk.write_at(&[owner + 1; REGION], offset).unwrap();
            assert!(region(owner) == [owner + 1; REGION]);
            assert!([[0; REGION], [next + 1; REGION]].contains(&region(next)));
            if round % 100 == owner.into() {
                seal(&disk);
            }
            disk.zero(offset, REGION as u64).unwrap();
            assert!(region(owner) == [0; REGION]);
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|owner| drop(scope.spawn(move || work(owner)))));
}
