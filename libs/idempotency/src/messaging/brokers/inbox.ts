import { from, type Observable, of, throwError } from 'rxjs';
import { LATE, within } from '../../core/async.js';
import type { Engine } from '../../core/engine.js';
import { consumerScope } from '../../core/identity.js';
import { contained } from '../../core/log.js';
import { runHandler, type Subscriber, type HandlerResult, skipped } from './run-handler.js';
import { Backlog } from './backlog.js';
import { type Broker, type Delivery, type Message, type Verdict, VERDICTS } from './broker.js';
import { reportDeadLetter } from '../dead-letter.js';

const STORE_CHECK_MS = 5_000;
const STOPPING = new Error('The app is shutting down, so the message is left to the broker.');

/** The deliveries that one server has not answered yet. */
export class Inbox {
  readonly backlog: Backlog;
  private readonly controllers = new Set<AbortController>();
  private isClosing = false;

  constructor(
    readonly engine: Engine,
    readonly broker: Broker,
  ) {
    this.backlog = new Backlog(engine.inFlight.max);
    engine.stopping.addEventListener('abort', () => this.endWaits());
  }

  get isStopping(): boolean {
    return this.isClosing || this.engine.stopping.aborted;
  }

  async receive(subscribers: Subscriber[], message: Message): Promise<Observable<unknown>> {
    const { activity, stopping } = this.engine;
    const controller = new AbortController();
    if (this.isStopping) controller.abort(STOPPING);
    // Shutdown waits for the answers to work that was under way, not for what it turns away.
    const isAwaited = !stopping.aborted;
    if (isAwaited) activity.begin();
    this.controllers.add(controller);
    try {
      return await new Settlement(this, subscribers, message, controller).run();
    } finally {
      this.controllers.delete(controller);
      if (isAwaited) activity.end();
    }
  }

  /** A standalone microservice closes its server first, and that may wait for the handlers. */
  async close(closeServer: () => unknown): Promise<void> {
    this.isClosing = true;
    this.endWaits();
    try {
      await this.broker.beforeClose?.();
      await closeServer();
    } finally {
      this.isClosing = false;
    }
  }

  private endWaits(): void {
    for (const controller of this.controllers) controller.abort(STOPPING);
  }
}

/** One delivery: runs all its handlers, as often as it takes, and then answers the broker once. */
class Settlement {
  private readonly isRequest: boolean;
  private readonly delivery: Delivery;
  /** Aborts when the message may wait here no longer. */
  private readonly signal: AbortSignal;
  private attempts: number;
  private results: HandlerResult[] = [];

  constructor(
    private readonly inbox: Inbox,
    private readonly subscribers: Subscriber[],
    private readonly message: Message,
    controller: AbortController,
  ) {
    const [, context] = message;
    this.isRequest = !subscribers[0].listener.isEventHandler && inbox.broker.isRequest(context);
    this.delivery = inbox.broker.track(context, (reason) => controller.abort(reason));
    this.signal = controller.signal;
    this.attempts = this.delivery.attempts;
  }

  async run(): Promise<Observable<unknown>> {
    let verdict: Verdict = 'wait';
    try {
      verdict = await this.persist();
    } finally {
      // If this fails the broker delivers again, and that delivery is a duplicate like any other.
      await contained('Answering the broker', () =>
        this.delivery.settle(verdict, this.attempts, this.inbox.isStopping),
      );
    }
    return this.replyFor(verdict);
  }

  /** Tries until the message has ended, or has to go back to the broker. */
  private async persist(): Promise<Verdict> {
    const { delivery, signal } = this;
    const { backlog } = this.inbox;
    const tryOnce = (): Promise<Verdict> => this.tryOnce();
    for (let faults = 0; ;) {
      // The sender of a request is waiting, and may be a handler that holds a turn.
      const verdict = await (this.isRequest ? tryOnce() : backlog.inTurn(signal, tryOnce));
      if (!verdict) return 'wait';
      if (verdict !== 'wait') backlog.madeProgress();
      if (verdict === 'done' || verdict === 'drop') return verdict;

      if (verdict === 'wait') await backlog.afterStoreFault(++faults, signal);
      else if (delivery.redelivers) await backlog.afterFailure(this.attempts, signal);
      else await backlog.afterFailure(this.attempts - Math.max(delivery.attempts - 1, 0), signal);
      if (signal.aborted || (verdict === 'retry' && delivery.redelivers)) return verdict;
    }
  }

  private async tryOnce(): Promise<Verdict> {
    this.results = await this.deliver();
    if (worstOf(this.results) === 'retry') {
      if (await this.isStoreAway()) return 'wait';
      this.attempts++;
      for (const result of this.results) {
        const { maxAttempts = this.delivery.maxAttempts } = result.consumer.options;
        if (result.verdict === 'retry' && this.attempts >= maxAttempts) result.verdict = 'drop';
      }
    }
    const verdict = worstOf(this.results);
    // Dead letters are reported only once no other handler needs the message again.
    if (verdict !== 'drop') return verdict;
    for (const { consumer, deadLetter } of this.results) {
      if (deadLetter && !(await reportDeadLetter(consumer, deadLetter))) return 'wait';
    }
    return 'drop';
  }

  private async deliver(): Promise<HandlerResult[]> {
    const { subscribers, delivery, isRequest } = this;
    const skip = (verdict: Verdict, error: unknown): HandlerResult[] =>
      subscribers
        .filter(({ isDecorated }) => isDecorated)
        .map(({ consumer }) => skipped(consumer, this.message, verdict, error));
    if (delivery.isLastChance) {
      return skip('drop', new Error('Crashes or lost connections have used up its deliveries.'));
    }
    let { message } = this;
    try {
      if (this.results.length > 0) message = await delivery.fresh(this.attempts);
    } catch (error) {
      return skip('retry', error);
    }
    return Promise.all(
      subscribers.map((subscriber) =>
        runHandler(this.inbox.broker, subscriber, message, isRequest),
      ),
    );
  }

  /** An outage also breaks guards, and handlers that wrap its errors in their own. */
  private async isStoreAway(): Promise<boolean> {
    const id = { clientId: consumerScope(this.subscribers[0].consumer.name), key: 'any' };
    const lookup = this.inbox.engine.store().then((store) => store.find(id));
    return (await within(STORE_CHECK_MS, lookup).catch(() => LATE)) === LATE;
  }

  private replyFor(verdict: Verdict): Observable<unknown> {
    if (this.isRequest) {
      const { replies } = this.results[0];
      if (replies.status === 'fulfilled') return from(replies.value);
      return throwError(() => replies.reason as unknown);
    }
    if (verdict === 'done' || verdict === 'drop') return of(undefined);
    // Kafka moves on unless the handler fails, and rejoins its group if the error says so.
    return throwError(
      () => (this.signal.reason as unknown) ?? new Error('The message will be delivered again.'),
    );
  }
}

function worstOf(results: HandlerResult[]): Verdict {
  return VERDICTS.findLast((one) => results.some(({ verdict }) => verdict === one))!;
}
