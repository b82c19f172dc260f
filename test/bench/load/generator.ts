import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { lineItems } from '../app/line-items.js';
import { Connection } from './connection.js';

/** Not timed: it wakes a process that has been idle during the other contenders' turns. */
const LEAD_IN_MS = 100;

const UNDECORATED = '/undecorated';

/**
 * A closed loop. A job ends after `durationMs` or `requests`, and sends new keys unless it has
 * `keys` to repeat. In a `storm` all connections send one new key, and wait for each other.
 * With `waitMs` the handler waits that long, so the connections start spread over one such wait.
 * `beside` has some of the connections call another path, whose answers are not timed.
 */
class Load {
  private readonly start = performance.now();
  private readonly body;
  private readonly leadInMs;
  private readonly endMs;
  private readonly answerByKey = new Map();
  private readonly latencies = [];
  private readonly counts = { sent: 0, decorated: 0, replayed: 0, conflicts: 0, keys: 0 };

  constructor(private readonly job) {
    const { bodyBytes = 0, answerBytes, waitMs } = job;
    const body = {
      amount: 1999,
      currency: 'EUR',
      items: lineItems(bodyBytes),
      answerBytes,
      waitMs,
    };
    this.body = Buffer.from(JSON.stringify(body));
    this.leadInMs = LEAD_IN_MS + 2 * (job.waitMs ?? 0);
    this.endMs = this.leadInMs + (job.durationMs ?? Infinity);
  }

  async run(connections) {
    if (this.job.storm) await this.storms(connections);
    else await Promise.all(connections.map((it, index) => this.loop(it, index)));
    const timedMs = Math.min(this.elapsedMs, this.timedUntilMs) - this.leadInMs;
    return {
      ...this.counts,
      perSecond: (this.latencies.length / timedMs) * 1000,
      latencies: this.latencies,
      keysWithTwoAnswers: [...this.answerByKey.values()].filter(({ size }) => size > 1).length,
    };
  }

  private get path() {
    return this.job.path ?? '/payments';
  }

  private get elapsedMs() {
    return performance.now() - this.start;
  }

  /** The last requests of a slow route leave the app idle, so they are not timed. */
  private get timedUntilMs() {
    return this.job.waitMs || this.job.beside ? this.endMs : Infinity;
  }

  private get isOver() {
    const { requests = Infinity } = this.job;
    return this.counts.sent >= requests || this.elapsedMs >= this.endMs;
  }

  private async loop(connection, index) {
    const { keys, decoratedEvery = 1, waitMs, connections, beside } = this.job;
    if (waitMs) await sleep((index / connections) * waitMs);
    while (!this.isOver) {
      const turn = this.counts.sent;
      const isDecorated = (turn + 1) % decoratedEvery === 0;
      if (keys) await this.repeat(connection, keys[turn % keys.length]);
      else if (index < beside?.connections) await this.send(connection, randomUUID(), beside.path);
      else await this.send(connection, randomUUID(), isDecorated ? this.path : UNDECORATED);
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
    const { text } = await this.send(connection, key, this.path);
    this.answerByKey.set(key, (this.answerByKey.get(key) ?? new Set()).add(text));
  }

  /** A 409 is no answer: the request is sent again at once, and its clock keeps running. */
  private async send(connection, key, path) {
    const { counts, body } = this;
    const sentAt = this.elapsedMs;
    counts.sent++;
    let answer;
    while ((answer = await connection.post(path, key, body)).status === 409) {
      counts.conflicts++;
      if (this.elapsedMs - sentAt > 30_000) throw new Error(`${key} stays in flight`);
    }
    if (answer.status !== 201 || answer.size <= (this.job.answerBytes ?? 0)) {
      throw new Error(`A wrong answer: ${answer.status} ${answer.text}`);
    }
    if (path !== UNDECORATED) counts.decorated++;
    if (answer.replayed) counts.replayed++;
    if (path === this.job.beside?.path) return answer;
    const answeredAt = this.elapsedMs;
    if (answeredAt >= this.leadInMs && answeredAt < this.timedUntilMs)
      this.latencies.push(answeredAt - sentAt);
    return answer;
  }
}

async function runJob(job) {
  const opening = Array.from({ length: job.connections }, () => Connection.open(job.port));
  const connections = await Promise.all(opening);
  return new Load(job).run(connections).finally(() => connections.forEach((it) => it.close()));
}

process.on('message', (job) =>
  runJob(job).then(
    (result) => process.send({ result }),
    (error) => process.send({ error }),
  ),
);
