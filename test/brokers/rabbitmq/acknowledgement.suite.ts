import { Scope, UseGuards } from '@nestjs/common';
import { ClientRMQ, RmqContext, RmqRecordBuilder } from '@nestjs/microservices';
import { lastValueFrom } from 'rxjs';
import { consumer, failNextCommit, failsOnce } from '../../support/scripted.consumer.js';
import { gate, until } from '../../support/waiting.js';

const ack = (context) => context.getChannelRef().ack(context.getMessage());
const acksByHand = ({ context, save }) => (ack(context), save());

export function acknowledgementTests(queue) {
  test.each([
    ['leaves it to the library', {}],
    ['acknowledges by hand', { handler: acksByHand }],
    ['is request-scoped', { handler: acksByHand, scope: Scope.REQUEST }],
  ])('m1, m1, m2 take effect once each, where the handler %s', async (_, config) => {
    const t = await queue.consume([consumer(config)]);
    for (const id of ['m1', 'm1', 'm2']) await queue.publish(id);
    expect(await queue.answered(3)).toEqual(['ack m1', 'ack m1', 'ack m2']);
    expect(await t.charges()).toBe(2);
    await t.close();
    expect(await queue.waiting()).toBe(0);
  });

  test('the id can be a header, and a pattern a wildcard', async () => {
    const t = await queue.consume([consumer({ pattern: 'orders.*' })], {
      server: { wildcards: true },
    });
    const message = { pattern: 'orders.paid', headers: { 'idempotency-key': 7 } };
    for (let i = 0; i < 2; i++) await queue.publish(undefined, message);
    await queue.answered(2);
    expect(t.types()).toEqual(['executed', 'replayed']);
  });

  test('the context and the rest of the channel work as usual', async () => {
    let seen;
    const handler = async ({ context }) => {
      const { queue: name } = await context.getChannelRef().checkQueue(queue.options.queue);
      seen = [context instanceof RmqContext, context.getPattern(), name];
    };
    await queue.consume([consumer({ handler })]);
    await queue.publish('m1');
    await queue.answered(1);
    expect(seen).toEqual([true, 'charge', queue.options.queue]);
  });

  test('acknowledged by hand, and then the commit fails: the message comes back', async () => {
    const t = await queue.consume([consumer({ handler: acksByHand })]);
    await failNextCommit(t);
    await queue.publish('m1');
    expect(await queue.answered(2)).toEqual(['requeue m1', 'ack m1']);
    expect(await t.charges()).toBe(1);
  });

  test.each([
    ['throws', failsOnce, {}],
    ['throws under nackOnInternalError', failsOnce, { nackOnInternalError: true }],
    [
      'requeues by hand',
      async ({ context, save, run }) => {
        await save();
        if (run === 1) context.getChannelRef().nack(context.getMessage());
      },
      {},
    ],
  ])('a handler that %s is rolled back, and the redelivery runs', async (_, handler, server) => {
    const t = await queue.consume([consumer({ handler })], { server });
    for (const id of ['m1', 'm2']) await queue.publish(id);
    expect(await queue.answered(3)).toEqual(['requeue m1', 'ack m1', 'ack m2']);
    expect(await t.charges()).toBe(2);
  });

  test('a duplicate of a message still in flight is not acknowledged', async () => {
    const held = gate();
    const handler = (tools) => held.pass().then(() => failsOnce(tools));
    const t = await queue.consume([consumer({ handler, options: { waitMs: 0 } })], {
      server: { prefetchCount: 2 },
    });
    for (const id of ['m1', 'm1']) await queue.publish(id);
    await until(() => t.outcomes.length > 0);
    expect(queue.answers).toEqual([]);
    held.open();
    await until(async () => (await queue.answered(1)).filter((a) => a === 'ack m1').length === 2);
    expect(await t.charges()).toBe(1);
  });

  describe.each([Scope.DEFAULT, Scope.REQUEST])(
    'two handlers of one delivery (scope %d)',
    (scope) => {
      test('each runs once, and the message stays until both have committed', async () => {
        const billing = consumer({ scope, handler: acksByHand });
        const audit = consumer({ scope, name: 'Audit', handler: failsOnce });
        const t = await queue.consume([billing, audit]);
        await queue.publish('m1');
        expect(await queue.answered(1)).toEqual(['ack m1']);
        expect([billing.runs, audit.runs, await t.charges()]).toEqual([1, 2, 2]);
      });

      test('an undecorated one cannot acknowledge for the other', async () => {
        const plain = consumer({ name: 'Plain', options: null, handler: (it) => ack(it.context) });
        const t = await queue.consume([plain, consumer({ scope, handler: failsOnce })]);
        await queue.publish('m1');
        expect(await queue.answered(1)).toEqual(['ack m1']);
        expect([plain.runs, await t.charges()]).toEqual([1, 1]);
      });

      test('one that has succeeded does not run again, though it has no key', async () => {
        const keyless = consumer({ scope, options: { required: false } });
        const handler = ({ run }) => run > 2 || Promise.reject(new Error('Not yet'));
        const plain = consumer({ name: 'Plain', options: null, handler });
        const t = await queue.consume([keyless, plain]);
        await queue.publish(undefined);
        expect(await queue.answered(1)).toEqual(['ack undefined']);
        expect([keyless.runs, plain.runs, await t.charges()]).toEqual([1, 3, 1]);
      });

      test("one that changes the payload does not change the other's fingerprint", async () => {
        const plain = consumer({
          name: 'Plain',
          options: null,
          handler: ({ data, run }) => (data.run = run),
        });
        const t = await queue.consume([plain, consumer({ scope })]);
        for (const id of ['m1', 'm1']) await queue.publish(id);
        await queue.answered(2);
        expect(t.types()).toEqual(['executed', 'replayed']);
      });

      test("one's refusal waits until the other has committed", async () => {
        const refusing = consumer({ scope, decorators: [UseGuards({ canActivate: () => false })] });
        const t = await queue.consume([refusing, consumer({ name: 'Audit', handler: failsOnce })]);
        await queue.publish('m1');
        expect(await queue.answered(2)).toEqual(['requeue m1', 'drop m1']);
        expect([await t.charges(), t.deadLetters.length]).toEqual([1, 1]);
      });
    },
  );

  test('a pattern with no decorated handler is left to the app', async () => {
    const handler = ({ context }) => context.getChannelRef().reject(context.getMessage(), false);
    await queue.consume([consumer(), consumer({ pattern: 'other', options: null, handler })]);
    await queue.publish('m1', { pattern: 'other' });
    expect(await queue.answered(1)).toEqual(['reject m1']);
  });

  test('a message with replyTo but no packet id gets no reply, so it is tried again', async () => {
    const t = await queue.consume([consumer({ replies: true, handler: failsOnce })]);
    await queue.publish('m1', { replyTo: 'foreign', correlationId: 'c1' });
    expect(await queue.answered(2)).toEqual(['requeue m1', 'ack m1']);
    expect(await t.charges()).toBe(1);
  });

  test('a request hears of a failure, and a duplicate gets the stored reply', async () => {
    const handler = async (tools) => new RmqRecordBuilder(await failsOnce(tools)).build();
    const t = await queue.consume([consumer({ replies: true, handler })]);
    const client = new ClientRMQ({ ...queue.options, noAck: true });
    const request = new RmqRecordBuilder({ amount: 5 }).setOptions({ messageId: 'm1' }).build();
    const ask = () => lastValueFrom(client.send('charge', request)).catch((error) => error);
    const replies = [await ask(), await ask(), await ask()];
    await client.close();

    const charge = { id: 2, amount: 5, reference: null };
    expect(replies).toEqual([expect.objectContaining({ status: 'error' }), charge, charge]);
    expect(await queue.answered(3)).toEqual(['drop m1', 'ack m1', 'ack m1']);
    expect([await t.charges(), t.deadLetters]).toEqual([1, []]);
  });
}
