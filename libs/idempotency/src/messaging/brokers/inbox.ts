import { from, type Observable, of, throwError } from 'rxjs';
import type { Engine } from '../../core/engine.js';
import { contained, logError } from '../../core/log.js';
import { reportDeadLetter } from '../dead-letter.js';
import { Backlog } from './backlog.js';
import { type Broker, type Delivery, type Message, type Verdict, VERDICTS } from './broker.js';
import { failed, type HandlerResult, runHandler, type Subscriber } from './run-handler.js';

const STOPPING = new Error('The app is shutting down, so the message is left to the broker.');

/** The deliveries that one server has not answered yet. */
export class Inbox {
  readonly backlog: Backlog;
  private readonly controllers = new Set<AbortController>();
  private isClosing = false;

  constructor(
    private readonly engine: Engine,
    readonly broker: Broker,
  ) {
    this.backlog = new Backlog(engine);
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

  /** A standalone microservice closes its server before the shutdown hooks, so the waits end here. */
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
      // A request skips the line: its sender may be a running handler, which would deadlock.
      const verdict = await (this.isRequest ? tryOnce() : backlog.inTurn(signal, tryOnce));
      if (!verdict) return 'wait';
      // A request that has failed says nothing of the store.
      if (this.isRequest ? verdict === 'done' : verdict !== 'wait') backlog.madeProgress();
      if (verdict === 'done' || verdict === 'drop') return verdict;

      // A redelivery would run the handlers that have succeeded again, so the retry stays here.
      const redelivers = delivery.redelivers && !this.results.some((one) => one.verdict === 'done');
      // A message that was given back after a long wait starts again with short pauses.
      const forgiven = redelivers ? 0 : Math.max(delivery.attempts - 1, 0);
      if (verdict === 'wait') await backlog.afterStoreFault(++faults, signal);
      else await backlog.afterFailure(this.attempts - forgiven, signal);
      if (signal.aborted || (verdict === 'retry' && redelivers)) return verdict;
    }
  }

  private async tryOnce(): Promise<Verdict> {
    const { backlog } = this.inbox;
    const beganInOutage = backlog.isInOutage;
    this.results = await Promise.all(
      this.subscribers.map((one, index) => this.deliver(one, index)),
    );
    const worst = worstOf(this.results);
    const blamesMessage = worst === 'retry' || (worst === 'drop' && !this.isRequest);
    // An outage also breaks guards and handlers, which may pass it on as a refusal of their own.
    if (blamesMessage && ((await backlog.isStoreAway()) || beganInOutage)) return 'wait';
    if (worst === 'retry') this.attempts++;
    for (const result of this.results) {
      const { maxAttempts = this.delivery.maxAttempts } = result.consumer.options;
      if (result.verdict === 'retry' && this.attempts >= maxAttempts) result.verdict = 'drop';
    }
    const verdict = worstOf(this.results);
    // Dead letters are reported only once no other handler needs the message again.
    return verdict === 'drop' && !(await this.reportDeadLetters()) ? 'wait' : verdict;
  }

  private async deliver(subscriber: Subscriber, index: number): Promise<HandlerResult> {
    const { delivery } = this;
    const earlier = this.results.at(index);
    if (earlier?.verdict === 'done') return earlier;
    let { message } = this;
    if (delivery.isLastChance) {
      const error = new Error('Crashes or lost connections have used up its deliveries.');
      return failed(subscriber.consumer, message, 'drop', error);
    }
    try {
      // A change to the payload must not reach the fingerprint of another attempt or handler.
      if (earlier || index > 0) message = await delivery.fresh(this.attempts);
    } catch (error) {
      return failed(subscriber.consumer, message, 'retry', error);
    }
    return runHandler(this.inbox.broker, subscriber, message, this.isRequest);
  }

  /** Reports one for each consumer. Resolves to false if dropping the message would lose it. */
  private async reportDeadLetters(): Promise<boolean> {
    const letters = new Map(
      this.results.flatMap((one) => (one.deadLetter ? [[one.consumer, one.deadLetter]] : [])),
    );
    try {
      if (letters.size > 0) await this.inbox.broker.queue.assertKeepsDeadLetters?.();
    } catch (error) {
      logError('A dead letter stays in its queue', error);
      return false;
    }
    for (const letter of letters) if (!(await reportDeadLetter(...letter))) return false;
    return true;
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
