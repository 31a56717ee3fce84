//! The content codings that the layer can read.

use std::io::Write;

use brotli_decompressor::DecompressorWriter;
use flate2::write::{MultiGzDecoder, ZlibDecoder};

const BROTLI_BUFFER: usize = 16 << 10;

pub(super) type Sink<'a> = Box<dyn Write + Send + 'a>;

pub(super) fn is_readable_coding(coding: &[u8]) -> bool {
    matches!(
        &coding.to_ascii_lowercase()[..],
        b"gzip" | b"x-gzip" | b"deflate" | b"br" | b"identity"
    )
}

/// Returns what decodes into `sink`.
pub(super) fn decoder<'a>(sink: Sink<'a>, coding: &[u8]) -> Option<Sink<'a>> {
    Some(match &coding.to_ascii_lowercase()[..] {
        b"gzip" | b"x-gzip" => Box::new(MultiGzDecoder::new(sink)),
        b"deflate" => Box::new(ZlibDecoder::new(sink)),
        b"br" => Box::new(DecompressorWriter::new(sink, BROTLI_BUFFER)),
        b"identity" => sink,
        _ => return None,
    })
}
