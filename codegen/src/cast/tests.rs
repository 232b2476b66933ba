use super::*;
use crate::spec::{BlockScale, Element, ScaleType, Table};

fn cast(element: Element, of_type: ScaleType, per: Span, precision: Precision) -> Cast {
    let scale = Some(BlockScale { of_type, per, act_order: false });
    Cast::of(Format { element, scale, global: None }, precision)
}

#[test]
fn every_bit_of_a_packed_word_goes_to_one_bit_of_one_register() {
    let tables = [4, 8].map(|count| Element::Table(Table::new(&[1.0; 8][..count]).unwrap()));
    for element in Element::NAMED.iter().map(|named| named.1).chain(tables) {
        for precision in [Precision::Bf16, Precision::F16] {
            let cast = Cast::of(Format { element, scale: None, global: None }, precision);
            let mut taken = vec![0; cast.words_per_round() as usize];
            let (gathers, is_table) = (cast.gathers(), matches!(element, Element::Table(_)));
            assert_eq!(gathers.len() as u32, 4 * cast.slices_per_round());
            let moves = gathers.concat().len();
            assert!(is_table || moves <= 2 * gathers.len(), "{element:?} takes {gathers:x?}");
            for moves in gathers {
                let fills_words = 16 % element.bits() == 0;
                assert!(!fills_words || moves.len() <= 3, "{element:?} takes {moves:x?}");
                let mut filled = 0;
                for Move { word, rotation, mask } in moves {
                    let source = mask.rotate_right(rotation);
                    assert_eq!((taken[word as usize] & source, filled & mask), (0, 0));
                    taken[word as usize] |= source;
                    filled |= mask;
                }
                assert_eq!(filled.count_ones() as usize, 2 * element.bits());
            }
            assert!(taken.iter().all(|&bits| bits == u32::MAX), "{element:?} as {precision:?}");
        }
    }
}

#[test]
fn the_common_formats_pack_no_more_scale_bytes_than_they_came_with() {
    for (element, scale, block) in [
        (Element::E2m1, ScaleType::Ue8m0, 32),
        (Element::E2m1, ScaleType::E4m3, 16),
        (Element::E4m3, ScaleType::Ue8m0, 32),
        (Element::Int4, ScaleType::Bf16, 32),
        (Element::Int4, ScaleType::F16, 64),
        (Element::Table(Table::of_16([1.0; 16])), ScaleType::F32, 64),
    ] {
        for precision in [Precision::Bf16, Precision::F16] {
            let packed = cast(element, scale, Span::Columns(block), precision).footprint();
            assert_eq!(packed.strip_scale_bytes as usize, 16 * 64 / block * scale.dtype().size());
        }
    }
}

#[test]
fn a_strip_stores_its_tile_scales_once() {
    let cast = cast(Element::E4m3, ScaleType::F32, Span::Tile(128, 128), Precision::Bf16);
    assert_eq!(cast.footprint().strip_scale_bytes, 16);
}
