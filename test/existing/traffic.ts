import { jest } from '@jest/globals';
import { Participant } from '../../libs/idempotency/src/postgres/safety-nets/participant.js';

/** Takes the time limit off the nets' waits, so that a stall ends at `timeoutMs` on any machine. */
export function makeStallsLast() {
  const { waitFor } = Participant.prototype;
  let spy;
  beforeEach(() => {
    spy = jest
      .spyOn(Participant.prototype, 'waitFor')
      .mockImplementation(function (other, event, _, ask) {
        return waitFor.call(this, other, event, 60_000, ask);
      });
  });
  afterEach(() => spy.mockRestore());
}

/** Sends `bodies` from that many clients, each one request at a time, and gives the answers in order. */
export async function traffic(t, path, clients, bodies) {
  const answers = [];
  let next = 0;
  const client = async (name) => {
    for (let at; (at = next++) < bodies.length;)
      answers[at] = await t.post(path, { client: name, body: bodies[at] });
  };
  await Promise.all(Array.from({ length: clients }, (_, index) => client(`client ${index}`)));
  return answers;
}

export const times = (count, make) => Array.from({ length: count }, (_, index) => make(index));

export const countOf = (answers, status) => answers.filter((each) => each.status === status).length;
