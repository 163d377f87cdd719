//! One run of the FILES builtin, and what it reports. None of that is trusted.

use bytes::{Buf, Bytes, BytesMut};
use mayfly_proto::guest::FileReport;
use mayfly_proto::guest::file_failure::Cause;
use mayfly_proto::guest::file_report::Report;
use mayfly_proto::id::CommandId;
use mayfly_proto::types::{Builtin, Command, Stream};
use prost::Message;
use tonic::{Code, Status};

use super::attachment::{Attachment, Heard};
use super::outcome::{End, judge};
use super::visit::Visit;

/// The fleet's own calls have no use for this code.
pub const DISK_FULL: Code = Code::OutOfRange;
const MAX_REPORT_BYTES: usize = 1 << 20;
const MAX_COMPLAINT_BYTES: usize = 1024;
/// The exit code that goes with a failure's report.
const FAILED: i32 = 1;

pub fn garbled() -> Status {
    Status::internal("the sandbox's answer makes no sense")
}

pub struct Operation {
    pub attachment: Attachment,
    printed: BytesMut,
    complaint: Vec<u8>,
    exit_code: Option<i32>,
}

impl From<Attachment> for Operation {
    fn from(attachment: Attachment) -> Self {
        Self { attachment, printed: BytesMut::new(), complaint: Vec::new(), exit_code: None }
    }
}

impl Operation {
    /// Its words are what the audit log shows.
    pub async fn command(visit: &Visit, words: &[&str]) -> Result<Command, Status> {
        let argv = ["files"].iter().chain(words).map(|&word| word.into()).collect();
        Ok(Command { builtin: Builtin::Files.into(), ..visit.command(argv).await? })
    }

    /// It is killed if it is dropped before its end.
    pub fn start_as(visit: &Visit, id: CommandId, command: Command) -> Self {
        let mut attachment = Attachment::start(visit, id, command);
        attachment.owns_command = true;
        attachment.into()
    }

    pub async fn start(visit: &Visit, words: &[&str]) -> Result<Self, Status> {
        Ok(Self::start_as(visit, CommandId::random(), Self::command(visit, words).await?))
    }

    pub fn is_over(&self) -> bool {
        self.exit_code.is_some()
    }

    /// Waits for one piece of news.
    pub async fn listen(&mut self) -> Result<(), Status> {
        match self.attachment.next().await? {
            Heard::Output(Stream::Stdout, _) if self.printed.len() > 2 * MAX_REPORT_BYTES => {
                return Err(garbled());
            }
            Heard::Output(Stream::Stdout, data) => self.printed.extend_from_slice(&data),
            Heard::Output(_, data) => {
                self.complaint.extend(data.iter().take(MAX_COMPLAINT_BYTES - self.complaint.len()));
            }
            Heard::Started(_) | Heard::Room => {}
            Heard::Ended(exit) if exit.truncated => {
                return Err(Status::data_loss(
                    "the answer was larger than the sandbox's worker has room for",
                ));
            }
            Heard::Ended(exit) => match judge(&self.attachment.visit.id, &exit, &self.complaint)? {
                End::Exited(code @ (0 | FAILED)) => self.exit_code = Some(code),
                _ => {
                    let (how, complaint) =
                        (exit.tally_name(), String::from_utf8_lossy(&self.complaint));
                    return Err(Status::internal(
                        format!("the operation on files ended as `{how}` {complaint}").trim(),
                    ));
                }
            },
        }
        Ok(())
    }

    /// `None` once the operation has succeeded.
    pub async fn next_report(&mut self) -> Result<Option<Report>, Status> {
        loop {
            match take_report(&mut self.printed)? {
                Some(Report::Failure(failure)) => {
                    while !self.is_over() {
                        self.listen().await?;
                    }
                    return Err(Status::new(
                        code_of(failure.cause()),
                        format!("{:.5000}", failure.message),
                    ));
                }
                Some(report) => return Ok(Some(report)),
                None if self.exit_code == Some(0) && self.printed.is_empty() => return Ok(None),
                None if self.is_over() => return Err(garbled()),
                None => self.listen().await?,
            }
        }
    }

    /// Returns the one report, if any, of an operation that has succeeded.
    pub async fn finish(mut self) -> Result<Option<Report>, Status> {
        let report = self.next_report().await?;
        if self.next_report().await?.is_some() { Err(garbled()) } else { Ok(report) }
    }

    /// Of what follows the reports. `None` once the operation has succeeded.
    pub async fn next_bytes(&mut self) -> Result<Option<Bytes>, Status> {
        while self.printed.is_empty() && !self.is_over() {
            self.listen().await?;
        }
        if self.exit_code == Some(FAILED) {
            return Err(Status::internal("the file could not be read to its end"));
        }
        Ok((!self.printed.is_empty()).then(|| self.printed.split().freeze()))
    }

    /// Drops all that was printed up to the end of `mark`.
    pub async fn skip_past(&mut self, mark: &[u8]) -> Result<(), Status> {
        loop {
            if let Some(start) = self.printed.windows(mark.len()).position(|window| window == mark)
            {
                self.printed.advance(start + mark.len());
                return Ok(());
            }
            self.printed.advance(self.printed.len().saturating_sub(mark.len()));
            self.listen().await?;
        }
    }
}

fn take_report(printed: &mut BytesMut) -> Result<Option<Report>, Status> {
    let mut rest = &printed[..];
    let length = prost::decode_length_delimiter(&mut rest).ok();
    let Some(encoded) = length.and_then(|length| rest.get(..length)) else { return Ok(None) };
    let report = FileReport::decode(encoded).ok().and_then(|report| report.report);
    printed.advance(printed.len() - rest.len() + encoded.len());
    report.ok_or_else(garbled).map(Some)
}

fn code_of(cause: Cause) -> Code {
    match cause {
        Cause::Missing => Code::NotFound,
        Cause::Exists => Code::AlreadyExists,
        Cause::Invalid => Code::InvalidArgument,
        Cause::Denied => Code::PermissionDenied,
        Cause::Full => DISK_FULL,
        Cause::Other => Code::Internal,
    }
}

#[cfg(test)]
mod tests {
    use mayfly_proto::guest::{FileEntry, FileOpened};

    use super::*;

    /// With whether they ended in a garbled one.
    fn reports(input: &[u8], piece_bytes: usize) -> (Vec<Report>, bool) {
        let (mut printed, mut reports) = (BytesMut::new(), Vec::new());
        for piece in input.chunks(piece_bytes) {
            printed.extend_from_slice(piece);
            while let Some(report) = take_report(&mut printed).transpose() {
                let Ok(report) = report else { return (reports, true) };
                reports.push(report);
            }
        }
        (reports, false)
    }

    #[test]
    fn mangled_reports_read_the_same_however_they_are_cut() {
        let entry = FileEntry { path: "/a/b".into(), mode: 0o644, ..FileEntry::default() };
        let sent = vec![Report::Entry(entry), Report::Opened(FileOpened::default())];
        let encode = |report| FileReport { report: Some(report) }.encode_length_delimited_to_vec();
        let sample = Vec::from_iter(sent.iter().cloned().flat_map(encode));
        assert_eq!(reports(&sample, 1), (sent, false));
        mayfly_fuzz::fuzz(2000, &[sample], |input| {
            assert_eq!(reports(input, 1), reports(input, usize::MAX));
        });
    }
}
