//! A report's medians as a bar chart in SVG, each bar divided into its phases.

use std::fmt::Write;

use crate::report::Report;

const COLOURS: [&str; 8] =
    ["#4477aa", "#66ccee", "#228833", "#ccbb44", "#ee6677", "#aa3377", "#ee8866", "#44aa99"];
const LEFT: f64 = 290.0;
const WIDEST: f64 = 520.0;
const ROW: usize = 22;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

pub fn svg(report: &Report) -> String {
    let longest = report.measures.values().map(|row| row.p50_ms).fold(f64::MIN_POSITIVE, f64::max);
    let (mut body, mut legend) = (String::new(), Vec::new());
    let mut draw = |element: String| writeln!(body, "{element}").expect("a string takes any text");
    for ((measure, row), y) in report.measures.iter().zip((40..).step_by(ROW)) {
        let (width, line) = (row.p50_ms / longest * WIDEST, y + 12);
        let (end, name) = (LEFT - 8.0, measure.name());
        draw(format!(r#"<text x="{end}" y="{line}" text-anchor="end">{name}</text>"#));
        draw(format!(r##"<rect x="{LEFT}" y="{y}" width="{width:.1}" height="16" fill="#bbb"/>"##));
        let mut x = LEFT;
        for (name, ms) in &row.phases_ms {
            if !legend.contains(&name) && *ms / longest > 0.002 {
                legend.push(name);
            }
            let part = (ms / longest * WIDEST).min(LEFT + width - x);
            if let Some(at) = legend.iter().position(|known| *known == name) {
                let colour = COLOURS[at % COLOURS.len()];
                draw(format!(
                    r#"<rect x="{x:.1}" y="{y}" width="{part:.1}" height="16" fill="{colour}"/>"#
                ));
            }
            x += part;
        }
        let (start, median) = (LEFT + width + 6.0, row.p50_ms);
        draw(format!(r#"<text x="{start:.1}" y="{line}">{median:.1} ms</text>"#));
    }
    let y = 50 + ROW * report.measures.len();
    for ((name, colour), x) in legend.iter().zip(COLOURS.iter().cycle()).zip((20..).step_by(80)) {
        draw(format!(r#"<rect x="{x}" y="{y}" width="12" height="12" fill="{colour}"/>"#));
        draw(format!(r#"<text x="{}" y="{}">{}</text>"#, x + 16, y + 11, escape(name)));
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="900" height="{}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="20" y="22" font-weight="bold">Medians: {}</text>
{body}</svg>
"#,
        y + 30,
        escape(&report.title()),
    )
}
