import { contentKey } from 'nestjs-idempotency-keys/client';

const keyOf = (body, url = 'https://example.com/pay', method = 'POST') =>
  contentKey(new Request(url, { method, body }));

function upload(content, name = 'a.txt') {
  const form = new FormData();
  form.append('file', new Blob([content]), name);
  return form;
}

test('the key is the same in every release', async () => {
  expect(await keyOf('{"amount":5}')).toBe(
    '7f100e4d78e33597f27f49f4abdbb08c2889ebb0089b9ae37925d155e8275321',
  );
  expect(await keyOf(upload('a'))).toBe(
    '07d899b7273c54fb81f7782ec74ba2182df058521960413bf673a858f31c82d3',
  );
});

test('method, URL, body, and the name and content of a file each change it', async () => {
  const keys = await Promise.all([
    keyOf('a'),
    keyOf('b'),
    keyOf('a', 'https://example.com/pay?again'),
    keyOf('a', undefined, 'PUT'),
    keyOf(upload('a')),
    keyOf(upload('b')),
    keyOf(upload('a', 'b.txt')),
  ]);
  expect(new Set(keys).size).toBe(keys.length);
});
