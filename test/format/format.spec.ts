import { format1Tests } from './suite/postgres-1.js';
import { format2Tests } from './suite/postgres-2.js';
import { format3Tests } from './suite/postgres-3.js';
import { sealedTests } from './suite/postgres-sealed.js';
import { vectorTests } from './suite/postgres-vectors.js';

describe('fixed vectors', vectorTests);
describe('format 1', format1Tests);
describe('format 2', format2Tests);
describe('format 2, sealed', sealedTests);
describe.each(['clear', 'sealed'])('format 3, %s', format3Tests);
