//! A model process's side of the protocol: one thread reads, and one runs each stream.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::protocol::{self, Chunk, Reply, Request, Row, Usage};

const HEARTBEAT: Duration = Duration::from_millis(200);
const PARENT_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A chunk of this size is more than a socket's buffer holds.
const LARGE_CHUNK_BYTES: usize = 256 << 10;

/// One stream of a model. It takes rows and emits chunks, a step at a time.
pub trait Model {
    /// How many rows it would take now, and so how much of the next batch it gets; the rest stays
    /// next in line. It must take some when it has none.
    fn room(&self) -> usize;
    /// Returns the last chunks of rows that it refuses.
    fn admit(&mut self, rows: Vec<Row>) -> Vec<Chunk>;
    /// A short stretch of work. Rows are admitted and cancelled between steps. It is called only
    /// while some row has yet to get its last chunk, so no work can be left for afterwards.
    fn step(&mut self) -> Vec<Chunk>;
    fn cancel(&mut self, key: u64);
}

#[derive(Default)]
struct Inbox {
    batches: VecDeque<VecDeque<Row>>,
    is_held: bool,
    /// Rows that a stream has taken: which stream, and whether they are cancelled.
    running: HashMap<u64, (usize, bool)>,
    /// For each stream, its finished spells of work and the start of the present one.
    busy: HashMap<usize, (Duration, Option<Instant>)>,
}

impl Inbox {
    fn take(&mut self, stream: usize, room: usize) -> Vec<Row> {
        let Some(batch) = self.batches.front_mut().filter(|_| !self.is_held) else {
            return Vec::new();
        };
        let rows: Vec<Row> = batch.drain(..room.min(batch.len())).collect();
        self.batches.pop_front_if(|batch| batch.is_empty());
        self.running.extend(rows.iter().map(|row| (row.key, (stream, false))));
        rows
    }

    fn busy_s(&self) -> f64 {
        let total = |(done, since): &(Duration, Option<Instant>)| {
            (*done + since.map_or(Duration::ZERO, |since| since.elapsed())).as_secs_f64()
        };
        self.busy.values().map(total).sum::<f64>() / self.busy.len().max(1) as f64
    }
}

/// The connection to the engine.
pub struct Server {
    socket: UnixStream,
    /// When the last reply was sent. Holding it is the right to send.
    sending: Mutex<Instant>,
    inbox: Mutex<Inbox>,
    arrived: Condvar,
}

impl Server {
    pub fn new(socket: UnixStream) -> Arc<Self> {
        Arc::new(Self {
            socket,
            sending: Instant::now().into(),
            inbox: Mutex::default(),
            arrived: Condvar::new(),
        })
    }

    pub fn first_request(&self) -> io::Result<Request> {
        Ok(protocol::receive(&mut &self.socket)?.0)
    }

    /// A failure is left for [`Server::listen`] to notice.
    pub fn reply(&self, reply: &Reply) {
        let mut sent = self.sending.lock();
        _ = protocol::send_reply(&mut &self.socket, reply);
        *sent = Instant::now();
    }

    /// Says that work is going on, unless something was said just now.
    pub fn heartbeat(&self) {
        if self.sending.try_lock().is_some_and(|sent| sent.elapsed() > HEARTBEAT) {
            self.reply(&Reply::Alive);
        }
    }

    /// The socket alone does not show that the engine has died, if a fork of it holds the other end.
    fn hang_up_when_orphaned(&self) {
        let Ok(socket) = self.socket.try_clone() else { return };
        let engine = parent_id();
        std::thread::spawn(move || {
            while parent_id() == engine {
                std::thread::sleep(PARENT_CHECK_INTERVAL);
            }
            socket.shutdown(Shutdown::Both)
        });
    }

    /// Takes requests until the engine has gone. `gpu_peak` is told whether to reset the peak.
    pub fn listen(&self, gpu_peak: impl Fn(bool) -> Option<u64>) {
        self.hang_up_when_orphaned();
        while let Ok((request, arrays)) = protocol::receive(&mut &self.socket) {
            let mut inbox = self.inbox.lock();
            match request {
                Request::Batch { rows } => {
                    let with_audio = |(row, audio)| Row { audio, ..row };
                    inbox.batches.push_back(rows.into_iter().zip(arrays).map(with_audio).collect());
                }
                Request::Cancel { mut keys } => {
                    keys.sort_unstable();
                    let is_kept = |row: &Row| keys.binary_search(&row.key).is_err();
                    inbox.batches.iter_mut().for_each(|batch| batch.retain(is_kept));
                    inbox.batches.retain(|batch| !batch.is_empty());
                    for key in keys {
                        inbox.running.entry(key).and_modify(|(_, cancelled)| *cancelled = true);
                    }
                }
                Request::Hold { is_held } => inbox.is_held = is_held,
                Request::Usage { resets_peaks } => {
                    let busy_s = inbox.busy_s();
                    drop(inbox);
                    let usage = Usage { busy_s, peak_gpu_bytes: gpu_peak(resets_peaks) };
                    self.reply(&Reply::Usage { usage });
                }
                Request::Load { .. } => return,
            }
            self.arrived.notify_all();
        }
    }

    /// Runs one stream for as long as the process lives.
    pub fn run(&self, stream: usize, model: &mut dyn Model) -> ! {
        // A batch of audio takes tens of milliseconds to send, which the device should not wait for.
        let (outbox, outgoing) = mpsc::sync_channel(1);
        std::thread::scope(|scope| {
            scope.spawn(|| outgoing.into_iter().for_each(|chunks| self.send_chunks(chunks)));
            self.work(stream, model, outbox)
        })
    }

    /// A long clip or a video goes by itself, so that its row doesn't wait for the rest of the batch.
    fn send_chunks(&self, mut chunks: Vec<Chunk>) {
        for chunk in &mut chunks {
            if chunk.frames.take_if(|frames| frames.bytes() != Some(frames.pixels.len())).is_some()
            {
                chunk.error = Some("its pixels don't match its frames' size".into());
            }
        }
        while !chunks.is_empty() {
            let long = chunks.iter().position(|chunk| chunk.bytes() >= LARGE_CHUNK_BYTES);
            let rest = chunks.split_off(long.map_or(chunks.len(), |index| index + 1));
            self.reply(&Reply::Chunks { chunks: std::mem::replace(&mut chunks, rest) });
        }
    }

    fn work(
        &self,
        stream: usize,
        model: &mut dyn Model,
        outbox: mpsc::SyncSender<Vec<Chunk>>,
    ) -> ! {
        self.inbox.lock().busy.insert(stream, Default::default());
        let mut active = 0;
        loop {
            let mut inbox = self.inbox.lock();
            for (key, _) in inbox.running.extract_if(|_, state| *state == (stream, true)) {
                model.cancel(key);
                active -= 1;
            }
            let rows = inbox.take(stream, model.room());
            active += rows.len();
            let (done, since) = inbox.busy.entry(stream).or_default();
            if active == 0 {
                *done += since.take().map_or(Duration::ZERO, |since| since.elapsed());
                self.arrived.wait(&mut inbox);
                continue;
            }
            since.get_or_insert_with(Instant::now);
            drop(inbox);

            let chunks = if rows.is_empty() { model.step() } else { model.admit(rows) };
            if chunks.is_empty() {
                self.heartbeat();
                continue;
            }
            for chunk in chunks.iter().filter(|chunk| chunk.is_last) {
                active -= usize::from(self.inbox.lock().running.remove(&chunk.key).is_some());
            }
            _ = outbox.send(chunks);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two slots. A row takes as many steps as its seed, and says something at each.
    #[derive(Default)]
    struct Countdown(Vec<Row>);

    impl Model for Countdown {
        fn room(&self) -> usize {
            2 - self.0.len()
        }

        fn admit(&mut self, rows: Vec<Row>) -> Vec<Chunk> {
            self.0.extend(rows);
            Vec::new()
        }

        fn step(&mut self) -> Vec<Chunk> {
            let step = |row: &mut Row| {
                row.seed -= 1;
                Chunk { key: row.key, is_last: row.seed == 0, ..Chunk::default() }
            };
            let chunks = self.0.iter_mut().map(step).collect();
            self.0.retain(|row| row.seed > 0);
            chunks
        }

        fn cancel(&mut self, key: u64) {
            self.0.retain(|row| row.key != key);
        }
    }

    #[test]
    fn a_slot_goes_to_the_next_row_when_its_own_ends_or_is_cancelled() {
        let (engine, socket) = UnixStream::pair().unwrap();
        let server = Server::new(socket);
        let runner = Arc::clone(&server);
        std::thread::spawn(move || server.listen(|_| None));
        std::thread::spawn(move || runner.run(0, &mut Countdown::default()));
        let send = |rows: &[(u64, u32)]| {
            let arrays = vec![&[][..]; rows.len()];
            let rows = rows.iter().map(|&(key, seed)| Row { key, seed, ..Row::default() });
            protocol::send(&mut &engine, &Request::Batch { rows: rows.collect() }, &arrays)
                .unwrap();
        };
        let next_ended = || loop {
            if let (Reply::Chunks { chunks }, _) = protocol::receive(&mut &engine).unwrap()
                && let Some(chunk) = chunks.iter().find(|chunk| chunk.is_last)
            {
                break chunk.key;
            }
        };
        send(&[(1, u32::MAX), (2, 3), (3, 2), (4, u32::MAX), (5, 1)]);
        assert_eq!([next_ended(), next_ended()], [2, 3]);
        protocol::send(&mut &engine, &Request::Cancel { keys: vec![1] }, &[]).unwrap();
        assert_eq!(next_ended(), 5);
    }
}
