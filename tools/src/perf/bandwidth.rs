//! The loop of `bw`.

use super::options::Options;
use super::post::{READ, SEND, WRITE};
use super::round::Round;
use anyhow::Result;
use rdma_verbs::Opcode;

impl Round<'_> {
    /// Keeps every send queue full and every receive posted, until all of the round has completed.
    #[inline(never)]
    pub fn stream<const OP: u8, const INLINE: bool, const LIST: bool>(
        &mut self,
        options: &Options,
    ) -> Result<()> {
        let (lanes, cq) = (&mut self.end.lanes[..], &mut self.end.cq);
        let requests = &mut *self.requests;
        let (posts, last) = (options.posts(self.role), self.first + self.count);
        let receives = options.receives(self.role);
        let last_to_post = if posts { last } else { 0 };
        let list = if LIST { options.post_list } else { 1 };
        let streams = (u64::from(posts) + u64::from(receives)) * lanes.len() as u64;
        let (mut done, goal) = (streams * self.first, streams * last);

        while done < goal {
            for lane in &mut *lanes {
                while lane.room >= list && lane.posted < last_to_post {
                    let count = (last - lane.posted).min(list.into()) as u32;
                    match OP {
                        _ if !LIST => requests.post::<OP, INLINE>(lane, 1)?,
                        WRITE | READ => requests.post_segments::<OP>(lane, count)?,
                        _ => requests.post::<OP, INLINE>(lane, count)?,
                    }
                }
            }
            let before = done;
            for completion in cq.poll() {
                let length = completion.result()?;
                if OP == SEND && completion.opcode() == Opcode::RECV {
                    let lane = &mut lanes[completion.tag() as usize];
                    let handle = requests.accept(completion, length)?;
                    requests.offer(lane, handle, last)?;
                    done += 1;
                } else {
                    done += u64::from(requests.retire::<INLINE>(lanes, completion));
                }
            }
            if done == before {
                self.spinner.idle()?;
            } else {
                self.spinner.progress(done);
            }
        }
        Ok(())
    }
}
