//! Leaves some patches out of a series.
//!
//! Features add lines side by side, to the same structures and Makefiles. So one's patches have
//! another's lines as context, and git can neither apply nor merge them alone. A weave keeps every
//! line that a file ever had, and knows of each whether the whole series has it and whether the
//! kept part does. Each change then finds its place by number, with no guess.

use anyhow::{Context, Result, bail, ensure};

/// A hunk of a diff without context.
#[derive(Debug, PartialEq)]
pub struct Hunk {
    /// How many lines of the old file come before it.
    at: usize,
    removed: usize,
    added: Vec<Vec<u8>>,
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

/// `START` or `START,COUNT`, behind a sign.
fn range(text: &str) -> Option<(usize, usize)> {
    let text = text.get(1..)?;
    let (start, count) = text.split_once(',').unwrap_or((text, "1"));
    Some((start.parse().ok()?, count.parse().ok()?))
}

/// Reads `git diff -U0` of files that neither come nor go.
pub fn parse(diff: &[u8]) -> Result<Vec<(String, Vec<Hunk>)>> {
    let (mut files, mut lines) = (Vec::<(String, Vec<Hunk>)>::new(), lines(diff));
    while let Some(line) = lines.next() {
        let line = String::from_utf8_lossy(line);
        if let Some(path) = line.strip_prefix("+++ b/") {
            files.push((path.trim_end().into(), Vec::new()));
        } else if let Some(header) = line.strip_prefix("@@ ") {
            let mut ranges = header.split(' ').map_while(range);
            let ((start, removed), (_, added)) = ranges
                .next()
                .zip(ranges.next())
                .with_context(|| format!("{line:?} is no hunk's header"))?;
            let body = lines.by_ref().take(removed + added).skip(removed);
            let hunk = Hunk {
                at: start - usize::from(removed > 0),
                removed,
                added: body.map(|line| line[1..].to_vec()).collect(),
            };
            files.last_mut().context("a hunk has no file")?.1.push(hunk);
        } else if line.starts_with('\\') || line.contains(" /dev/null") {
            bail!("a patch adds or removes a file, or its last newline: {line:?}");
        }
    }
    Ok(files)
}

struct Line {
    text: Vec<u8>,
    in_whole: bool,
    in_part: bool,
}

/// One file, under all patches and under those that are kept.
pub struct Weave(Vec<Line>);

impl Weave {
    pub fn new(pristine: &[u8]) -> Self {
        let line = |text: &[u8]| Line {
            text: text.to_vec(),
            in_whole: true,
            in_part: true,
        };
        Self(lines(pristine).map(line).collect())
    }

    /// The file under the kept patches.
    pub fn part(&self) -> Vec<u8> {
        let kept = self.0.iter().filter(|line| line.in_part);
        kept.flat_map(|line| &line.text).copied().collect()
    }

    /// Follows the next patch of the whole series.
    pub fn apply(&mut self, hunks: &[Hunk], is_kept: bool) -> Result<()> {
        // From the end, so that the old line numbers hold.
        for hunk in hunks.iter().rev() {
            let whole = self.0.iter().enumerate().filter(|(_, line)| line.in_whole);
            let whole: Vec<_> = whole.map(|(index, _)| index).collect();
            let (before, _) = whole
                .split_at_checked(hunk.at + hunk.removed)
                .context("a hunk is past its file's end")?;
            for &index in &before[hunk.at..] {
                let line = &mut self.0[index];
                ensure!(
                    line.in_part || !is_kept,
                    "it changes another feature's line {:?}",
                    String::from_utf8_lossy(&line.text)
                );
                (line.in_whole, line.in_part) = (false, line.in_part && !is_kept);
            }
            let (mut at, mut added) =
                (before.last().map_or(0, |last| last + 1), hunk.added.clone());
            if is_kept && hunk.removed == 0 {
                at = self.slide(at, &mut added);
            }
            let line = |text| Line {
                text,
                in_whole: true,
                in_part: is_kept,
            };
            self.0.splice(at..at, added.into_iter().map(line));
        }
        Ok(())
    }

    /// Where two blocks start or end alike, as with `#endif`, a diff may show the new one as
    /// inserted into the other. This moves it to the other's edge, which gives the same whole.
    fn slide(&self, at: usize, added: &mut [Vec<u8>]) -> usize {
        let is_foreign = |line: &&Line| line.in_whole && !line.in_part;
        let above: Vec<_> = self.0[..at].iter().rev().take_while(is_foreign).collect();
        let below: Vec<_> = self.0[at..].iter().take_while(is_foreign).collect();
        if above.is_empty() || below.is_empty() {
            return at;
        }
        let same = |(line, text): (&&Line, &Vec<u8>)| line.text == *text;
        if below.iter().zip(added.iter().cycle()).all(same) {
            added.rotate_left(below.len() % added.len());
            at + below.len()
        } else if above.iter().zip(added.iter().rev().cycle()).all(same) {
            added.rotate_right(above.len() % added.len());
            at - above.len()
        } else {
            at
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(pristine: &str, patches: &[(bool, &str)]) -> Result<String> {
        let mut weave = Weave::new(pristine.as_bytes());
        for (is_kept, hunks) in patches {
            let files = parse(format!("+++ b/file\n{hunks}").as_bytes())?;
            weave.apply(&files[0].1, *is_kept)?;
        }
        Ok(String::from_utf8(weave.part())?)
    }

    #[test]
    fn a_kept_change_finds_its_place_among_lines_that_are_left_out() {
        let other = (false, "@@ -0,0 +1,2 @@\n+x\n+y\n@@ -2 +4 @@\n-b\n+B\n");
        let own = (true, "@@ -3 +3 @@\n-a\n+++ A\n@@ -4,0 +5 @@ f()\n+new\n");
        assert_eq!(
            part("a\nb\nc\n", &[other, own]).unwrap(),
            "++ A\nb\nnew\nc\n"
        );
    }

    #[test]
    fn a_block_inside_another_features_block_comes_out_whole() {
        let other = (false, "@@ -1,0 +2,3 @@\n+#if A\n+a\n+#endif\n");
        let own = (true, "@@ -3,0 +4,3 @@\n+#endif\n+#if B\n+b\n");
        assert_eq!(
            part("{\n}\n", &[other, own]).unwrap(),
            "{\n#if B\nb\n#endif\n}\n"
        );

        let other = (false, "@@ -1,0 +2,2 @@\n+/*\n+a */\n");
        let own = (true, "@@ -2,0 +3,2 @@\n+b */\n+/*\n");
        assert_eq!(part("{\n}\n", &[other, own]).unwrap(), "{\n/*\nb */\n}\n");
    }

    #[test]
    fn a_change_to_a_line_that_is_left_out_is_refused() {
        let patches = [
            (false, "@@ -0,0 +1 @@\n+x\n"),
            (true, "@@ -1 +1 @@\n-x\n+y\n"),
        ];
        let error = part("a\n", &patches).unwrap_err().to_string();
        assert!(error.contains("another feature's line \"x\\n\""), "{error}");
    }
}
