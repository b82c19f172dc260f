import { randomUUID } from 'node:crypto';
import { Connection } from './connection.js';
import { paymentBody } from './payment-body.js';

/** Not timed: it wakes a process that has been idle during the other contenders' turns. */
const LEAD_IN_MS = 100;

/**
 * A closed loop. A job ends after `durationMs` or `requests`, and sends new keys unless it has
 * `keys` to repeat. In a `storm` all connections send one new key, and wait for each other.
 */
class Load {
  private readonly start = performance.now();
  private readonly body;
  private readonly answerByKey = new Map();
  private readonly latencies = [];
  private readonly counts = { sent: 0, decorated: 0, replayed: 0, conflicts: 0, keys: 0 };

  constructor(private readonly job) {
    this.body = paymentBody(job.bodyBytes);
  }

  async run(connections) {
    if (this.job.storm) await this.storms(connections);
    else await Promise.all(connections.map((connection) => this.loop(connection)));
    return {
      ...this.counts,
      perSecond: (this.latencies.length / (this.elapsedMs - LEAD_IN_MS)) * 1000,
      latencies: this.latencies,
      keysWithTwoAnswers: [...this.answerByKey.values()].filter(({ size }) => size > 1).length,
    };
  }

  private get elapsedMs() {
    return performance.now() - this.start;
  }

  private get isOver() {
    const { durationMs = Infinity, requests = Infinity } = this.job;
    return this.counts.sent >= requests || this.elapsedMs >= LEAD_IN_MS + durationMs;
  }

  private async loop(connection) {
    const { keys, decoratedEvery = 1 } = this.job;
    while (!this.isOver) {
      const turn = this.counts.sent;
      const isDecorated = (turn + 1) % decoratedEvery === 0;
      if (keys) await this.repeat(connection, keys[turn % keys.length]);
      else await this.send(connection, randomUUID(), isDecorated);
    }
  }

  private async storms(connections) {
    while (!this.isOver) {
      const key = randomUUID();
      this.counts.keys++;
      await Promise.all(connections.map((connection) => this.repeat(connection, key)));
    }
  }

  private async repeat(connection, key) {
    const { text } = await this.send(connection, key, true);
    this.answerByKey.set(key, (this.answerByKey.get(key) ?? new Set()).add(text));
  }

  /** A 409 is no answer: the request is sent again at once, and its clock keeps running. */
  private async send(connection, key, isDecorated) {
    const { counts, body } = this;
    const path = isDecorated ? '/payments' : '/undecorated';
    const sentAt = this.elapsedMs;
    counts.sent++;
    let answer;
    while ((answer = await connection.post(path, key, body)).status === 409) {
      counts.conflicts++;
      if (this.elapsedMs - sentAt > 30_000) throw new Error(`${key} stays in flight`);
    }
    if (answer.status !== 201 || answer.size < body.length) {
      throw new Error(`A wrong answer: ${answer.status} ${answer.text}`);
    }
    if (isDecorated) counts.decorated++;
    if (answer.replayed) counts.replayed++;
    const answeredAt = this.elapsedMs;
    if (answeredAt >= LEAD_IN_MS) this.latencies.push(answeredAt - sentAt);
    return answer;
  }
}

process.on('message', async (job) => {
  const opening = Array.from({ length: job.connections }, () => Connection.open(job.port));
  const connections = await Promise.all(opening);
  process.send(await new Load(job).run(connections));
  for (const connection of connections) connection.close();
});
