import { Charge } from '../support/charge.entity.js';
import { useApp } from '../support/suite.js';
import { sleep } from '../support/waiting.js';

export const fail = () => Promise.reject(new Error('on purpose'));
export const swallow = () => {};

export async function increment(manager, pauseMs = 5) {
  const [row] = await manager.find(Charge, { lock: { mode: 'pessimistic_write' } });
  await sleep(pauseMs);
  await manager.update(Charge, row.id, { amount: row.amount + 1 });
}

export function useHandlers() {
  const t = useApp({ route: { timeoutMs: 5_000 } });
  const amounts = async () =>
    (await t.sql('SELECT amount FROM charges ORDER BY 1')).map((row) => row.amount);
  const run = async (handler, path = '/run') => {
    t.script.handler = async (tools) => void (await handler(tools));
    return (await t.post(path)).status;
  };
  return { t, amounts, run };
}
