//! How a transfer of layers is shown: bars on a terminal, and otherwise a line for each step.

use std::time::Duration;

use aenv_types::pull::{LayerStage, PullEvent, PushEvent, PushStage};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::print;

#[derive(Default)]
pub struct Progress {
    all: MultiProgress,
    layers: Vec<ProgressBar>,
    boot: Option<ProgressBar>,
}

pub fn style(template: &str) -> ProgressStyle {
    let style = ProgressStyle::with_template(template);
    style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ")
}

impl Progress {
    pub fn show(&mut self, event: &PullEvent) {
        match *event {
            PullEvent::Resolved { ref layers } => {
                for layer in layers {
                    let digest = layer.digest.trim_start_matches("sha256:");
                    self.add_bar(&format!("{digest:.12}"), layer.size);
                }
            }
            PullEvent::Layer { index, stage, bytes } => {
                let (word, is_last) = match stage {
                    LayerStage::Downloading => ("downloading", false),
                    LayerStage::Converting => ("converting", false),
                    LayerStage::Converted => ("converted", true),
                    LayerStage::Reused => ("reused", true),
                    LayerStage::Linked => ("linked", true),
                    LayerStage::Copied => ("copied", true),
                };
                self.advance(index, word, bytes, is_last);
            }
            PullEvent::Booting if self.all.is_hidden() => print::note("booting it once"),
            PullEvent::Booting => {
                let boot = self.all.add(ProgressBar::new_spinner());
                boot.set_style(style("{spinner} booting it once ({elapsed})"));
                boot.enable_steady_tick(Duration::from_millis(100));
                self.boot = Some(boot);
            }
            PullEvent::Done { ref name, .. } => {
                self.boot.take().inspect(|boot| boot.finish_and_clear());
                self.all.suspend(|| print::note(format_args!("the template `{name}` is ready")));
            }
            PullEvent::Kept | PullEvent::Failed { .. } => {}
        }
    }

    pub fn show_push(&mut self, event: &PushEvent) {
        let PushEvent::Layer { index, stage, bytes, size } = *event else { return };
        for number in self.layers.len()..=index.min(u8::MAX.into()) {
            self.add_bar(&format!("layer {:<3}", number + 1), 0);
        }
        self.layers.get(index).inspect(|bar| bar.set_length(size));
        let (word, is_last) = match stage {
            PushStage::Packing => ("packing", false),
            PushStage::Uploading => ("uploading", false),
            PushStage::Uploaded => ("uploaded", true),
            PushStage::Present => ("present", true),
        };
        self.advance(index, word, bytes, is_last);
    }

    fn add_bar(&mut self, name: &str, size: u64) {
        let bar = self.all.add(ProgressBar::new(size));
        bar.set_style(style("{prefix} {msg:11} [{bar:24}] {bytes}/{total_bytes}"));
        bar.set_prefix(print::escaped(name));
        bar.set_message("waiting");
        self.layers.push(bar.with_finish(ProgressFinish::Abandon));
    }

    fn advance(&self, index: usize, word: &'static str, bytes: u64, is_last: bool) {
        let Some(bar) = self.layers.get(index) else { return };
        if bar.message() != word {
            bar.set_message(word);
            if self.all.is_hidden() {
                print::note(format_args!("{} {word}", bar.prefix().trim_end()));
            }
        }
        bar.set_position(bytes);
        if is_last {
            bar.finish();
        }
    }
}
