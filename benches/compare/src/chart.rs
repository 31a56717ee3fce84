//! Draws the origin's load across expiries, with and without the layer.

use std::time::Instant;

use plotters::prelude::*;
use tokio::time::sleep;

use crate::contender::{Four, Kind};
use crate::support::ms;

const SECONDS: f64 = 10.0;
const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/origin-load.svg");

/// The queries running at each moment.
async fn load(kind: Kind) -> Vec<(f64, usize)> {
    let (_redis, four) = Four::with_redis(kind, "--ttl-ms 2000").await;
    four.origin.set_delay(ms(300));
    let began = Instant::now();
    let now = || began.elapsed().as_secs_f64();
    let clients = (0..200).map(async |index| {
        while now() < SECONDS {
            sleep(ms(fastrand::u64(..200))).await;
            four.client(index).get("/page").await;
        }
    });
    let samples = async {
        let mut samples = Vec::new();
        while now() < SECONDS {
            samples.push((now(), four.origin.gate.inside()));
            sleep(ms(20)).await;
        }
        samples
    };
    tokio::join!(futures_util::future::join_all(clients), samples).1
}

pub async fn run() -> anyhow::Result<()> {
    let series = [
        ("Redis cache without the layer", RGBColor(213, 94, 0), load(Kind::CacheAside).await),
        ("With tower-stampede", RGBColor(0, 114, 178), load(Kind::Stampede).await),
    ];
    let area = SVGBackend::new(PATH, (820, 340)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(
            "200 clients on 4 processes, a 300 ms query, a lifetime of 2 s",
            ("sans-serif", 20),
        )
        .margin(12)
        .x_label_area_size(42)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..SECONDS, 0..270_usize)?;
    let mut mesh = chart.configure_mesh();
    mesh.light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.08))
        .y_labels(6)
        .label_style(("sans-serif", 16));
    mesh.x_label_formatter(&|time| format!("{time:.0}"));
    mesh.x_desc("Seconds").y_desc("Queries running at the origin").draw()?;
    for (label, colour, samples) in series {
        let (style, peak) = (colour.stroke_width(2), samples.iter().map(|sample| sample.1).max());
        chart
            .draw_series(LineSeries::new(samples, style))?
            .label(format!("{label}: at most {}", peak.unwrap_or(0)))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperRight)
        .background_style(WHITE)
        .label_font(("sans-serif", 16))
        .draw()?;
    area.present()?;
    eprintln!("  drew docs/origin-load.svg");
    Ok(())
}
