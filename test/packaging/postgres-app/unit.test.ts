import { Test } from '@nestjs/testing';
import { IdempotencyModule, IdempotencyService } from 'nestjs-idempotency-keys';
import { MemoryStore } from 'nestjs-idempotency-keys/testing';

test('a service runs its work once, with no database', async () => {
  const module = await Test.createTestingModule({
    imports: [IdempotencyModule.forRoot({ store: new MemoryStore() })],
  }).compile();
  const work = jest.fn(() => 'done');
  const run = () => module.get(IdempotencyService).run({ clientId: 'shop', key: 'k' }, work);

  expect(await run()).toEqual({ result: 'done', replayed: false });
  expect(await run()).toEqual({ result: 'done', replayed: true });
  expect(work).toHaveBeenCalledTimes(1);
});
