import { Module } from '@nestjs/common';
import { SimulatedProcessor } from './simulated-processor.js';

/**
 * The name under which every route derives its processor key. With one name, the processor also
 * notices a key that moved from a payment to a refund after a crash.
 */
export const PROCESSOR_CALL = 'processor';

@Module({ providers: [SimulatedProcessor], exports: [SimulatedProcessor] })
export class ProcessorModule {}
